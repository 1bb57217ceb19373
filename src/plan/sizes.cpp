// Sizes as expressions: how they are made, evaluated and written.
#include <algorithm>

#include "plan/definition.h"

namespace imbrex::plan {

struct Size::Node {
  Size a, b;
  std::string name;  // Only a variable has one.
};

namespace {

using Kind = Size::Kind;

Index floor_quotient(Index a, Index b) {
  if (b == 0) fail("a size is divided by zero");
  if (b == -1) return checked_product(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

Index floor_remainder(Index a, Index b) {
  if (b == 0) fail("a size is divided by zero");
  const Index truncated = b == -1 ? 0 : a % b;
  return truncated != 0 && (truncated < 0) != (b < 0) ? truncated + b : truncated;
}

Index apply(Kind kind, Index a, Index b) {
  switch (kind) {
    case Kind::sum: return checked_sum(a, b);
    case Kind::product: return checked_product(a, b);
    case Kind::quotient: return floor_quotient(a, b);
    case Kind::remainder: return floor_remainder(a, b);
    case Kind::max: return std::max(a, b);
    default: return std::min(a, b);
  }
}

}  // namespace

Index checked_sum(Index a, Index b) {
  Index sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail("a size overflows");
  return sum;
}

Index checked_product(Index a, Index b) {
  Index product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail("a size overflows");
  return product;
}

Size Size::variable(Index number, std::string name) {
  Size size(number);
  size.kind_ = Kind::variable;
  size.node_ = std::make_shared<Node>(Node{0, 0, std::move(name)});
  return size;
}

Size Size::combine(Kind kind, const Size& a, const Size& b) {
  if (kind == Kind::constant || kind == Kind::variable) fail("a constant or a variable has no operands");
  if (!a.node_ && !b.node_) return apply(kind, a.number_, b.number_);
  // A constant goes first in a product and last in a sum, so that equal expressions mostly read the same.
  if ((kind == Kind::product && !b.node_) || (kind == Kind::sum && !a.node_)) return combine(kind, b, a);
  if (kind == Kind::product && !a.node_) {
    if (a.is_constant(0) || a.is_constant(1)) return a.is_constant(0) ? a : b;
    if (b.kind_ == Kind::product && !b.node_->a.node_) return a * b.node_->a * b.node_->b;
  }
  if ((kind == Kind::sum && b.is_constant(0)) || (kind == Kind::quotient && b.is_constant(1))) return a;
  Size size;
  size.kind_ = kind;
  size.node_ = std::make_shared<Node>(Node{a, b, {}});
  return size;
}

Index Size::node_value(const std::vector<Index>& variables) const {
  if (kind_ != Kind::variable) return apply(kind_, node_->a.value(variables), node_->b.value(variables));
  if (number_ >= static_cast<Index>(variables.size())) fail(node_->name + " is a variable of another plan");
  return variables[number_];
}

std::string Size::text() const {
  if (kind_ == Kind::constant) return std::to_string(number_);
  const Size &a = node_->a, &b = node_->b;
  const auto divides = [](const Size& size) { return size.kind_ == Kind::quotient || size.kind_ == Kind::remainder; };
  const auto factor = [&](const Size& size, bool is_divisor = false) {
    const bool needs_brackets = size.kind_ == Kind::sum || divides(size) || (is_divisor && size.kind_ == Kind::product);
    return needs_brackets ? "(" + size.text() + ")" : size.text();
  };
  switch (kind_) {
    case Kind::sum: return a.text() + (!b.node_ && b.number_ < 0 ? " - " + b.text().substr(1) : " + " + b.text());
    case Kind::product: return factor(a) + "*" + factor(b);
    case Kind::quotient: return factor(a) + "//" + factor(b, true);
    case Kind::remainder: return factor(a) + "%" + factor(b, true);
    case Kind::max: return "max(" + a.text() + ", " + b.text() + ")";
    case Kind::min: return "min(" + a.text() + ", " + b.text() + ")";
    default: return node_->name;
  }
}

}  // namespace imbrex::plan
