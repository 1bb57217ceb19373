#include "ops/check.h"

#include <algorithm>

namespace imbrex::ops {
namespace {

std::string describe(DType type) {
  const std::string bits = std::to_string(type.bits);
  switch (type.kind) {
    case DType::Kind::signed_integer: return "int" + bits;
    case DType::Kind::unsigned_integer: return "uint" + bits;
    case DType::Kind::floating: return "float" + bits;
    case DType::Kind::bfloat: return "bfloat" + bits;
    case DType::Kind::complex: return "complex" + bits;
    case DType::Kind::boolean: return "bool";
  }
  return "another " + bits + "-bit type";
}

}  // namespace

std::string describe(const Dims& sizes) {
  std::string text;
  for (const Index size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::optional<Dims> broadcast(const Dims& a, const Dims& b) {
  Dims both = a.rank() > b.rank() ? a : b;
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis) {
    if (a[axis] != b[axis] && a[axis] != 1 && b[axis] != 1) return {};
    both[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return both;
}

void Check::fail(const std::string& message) const { throw ArgumentError(operation_ + (": " + message)); }

void Check::fail_range(const std::string& message) const { throw std::out_of_range(operation_ + (": " + message)); }

void Check::type(const char* name, const Tensor& tensor, DType expected) const {
  if (tensor.dtype == expected || (expected == float32 && tensor.is_half())) return;
  fail(name + (" must be " + describe(expected)) + (expected == float32 ? ", bfloat16 or float16" : "") + ", but is " +
       describe(tensor.dtype));
}

void Check::shape(const char* name, const Tensor& tensor, const Dims& expected, DType type) const {
  this->type(name, tensor, type);
  if (tensor.sizes == expected) return;
  fail(name + (" must have shape " + describe(expected)) + ", but has " + describe(tensor.sizes));
}

void Check::shape(const char* name, const Optional& tensor, const Dims& expected) const {
  if (tensor) shape(name, *tensor, expected);
}

void Check::least_rank(const char* name, const Tensor& tensor, int rank) const {
  type(name, tensor);
  if (tensor.rank() >= rank) return;
  fail(name + (" must have " + std::to_string(rank)) + " or more dimensions, but has shape " + describe(tensor.sizes));
}

void Check::broadcasts(const char* name, const Tensor& tensor, const Dims& to, DType type) const {
  this->type(name, tensor, type);
  if (broadcast(tensor.sizes, to) == to) return;
  fail(name + (" must broadcast to shape " + describe(to)) + ", but has " + describe(tensor.sizes));
}

void Check::probability(const char* name, double value) const {
  if (value >= 0 && value <= 1) return;
  fail(name + (" must be between 0 and 1, but is " + std::to_string(value)));
}

int Check::axis(const Tensor& tensor, int axis) const {
  const int rank = std::max(tensor.rank(), 1);
  if (axis >= -rank && axis < rank) return axis < 0 ? axis + rank : axis;
  fail_range("dim must be in [" + std::to_string(-rank) + ", " + std::to_string(rank - 1) + "], but is " +
             std::to_string(axis));
}

const std::uint64_t* Check::seed(const char* name, const Dropout& dropout) const {
  probability(name, dropout.probability);
  if (dropout.probability == 0) return nullptr;
  if (!dropout.seed) fail("seed is needed for dropout");
  shape("seed", *dropout.seed, {}, int64);
  return static_cast<const std::uint64_t*>(dropout.seed->data);
}

Dims Check::product(const Tensor& input, const Tensor& other) const {
  least_rank("input", input, 2);
  least_rank("other", other, 2);
  shape("other", other, other.sizes.without_last(2) + Dims{input.sizes[-1], other.sizes[-1]});
  const auto batch = broadcast(input.sizes.without_last(2), other.sizes.without_last(2));
  if (!batch) {
    fail("other must have a batch that broadcasts with that of input's shape " + describe(input.sizes) +
         ", but has shape " + describe(other.sizes));
  }
  return *batch + Dims{input.sizes[-2], other.sizes[-1]};
}

Index Check::layer(const Tensor& input, const Tensor& weight, const Optional& bias) const {
  least_rank("input", input, 1);
  least_rank("weight", weight, 2);
  shape("weight", weight, {weight.sizes[0], input.sizes[-1]});
  shape("bias", bias, {weight.sizes[0]});
  return weight.sizes[0];
}

}  // namespace imbrex::ops
