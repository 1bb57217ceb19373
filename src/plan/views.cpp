// Views and their types, and the tensors that they stand for.
#include <algorithm>

#include "plan/definition.h"

namespace imbrex::plan {
namespace {

using Kind = DType::Kind;

struct NamedType {
  std::string_view name;
  DType dtype;
};

// DLPack has a kind for each 8-bit float. No operator takes those, but a foreign step may.
constexpr auto e4m3 = static_cast<Kind>(10), e5m2 = static_cast<Kind>(12);

const NamedType named_types[] = {{"float32", float32},
                                 {"bfloat16", bfloat16},
                                 {"float16", float16},
                                 {"float64", {Kind::floating, 64}},
                                 {"float8_e4m3fn", {e4m3, 8}},
                                 {"float8_e5m2", {e5m2, 8}},
                                 {"int64", int64},
                                 {"int32", {Kind::signed_integer, 32}},
                                 {"int16", {Kind::signed_integer, 16}},
                                 {"int8", {Kind::signed_integer, 8}},
                                 {"uint64", {Kind::unsigned_integer, 64}},
                                 {"uint32", {Kind::unsigned_integer, 32}},
                                 {"uint16", {Kind::unsigned_integer, 16}},
                                 {"uint8", uint8},
                                 {"bool", boolean},
                                 {"complex32", {Kind::complex, 32}},
                                 {"complex64", {Kind::complex, 64}},
                                 {"complex128", {Kind::complex, 128}}};

// An axis that is about to be inserted may also be the one after the last.
void check_axis(const View& view, int axis, bool is_new = false) {
  if (view.is_as_given) fail("the axes of " + text_of(view) + " are not known before it runs");
  const int rank = static_cast<int>(std::min(view.sizes.size(), view.strides.size()));
  if (axis < 0 || axis >= rank + (is_new ? 1 : 0)) fail(text_of(view) + " has no axis " + std::to_string(axis));
}

View with_axis(View view, int axis, const Size& size, const Size& stride) {
  check_axis(view, axis, true);
  view.sizes.insert(view.sizes.begin() + axis, size);
  view.strides.insert(view.strides.begin() + axis, stride);
  return view;
}

}  // namespace

std::string_view name_of(DType dtype) {
  for (const NamedType& type : named_types) {
    if (type.dtype == dtype) return type.name;
  }
  fail("a type has no name");
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const NamedType& type : named_types) {
    if (type.name == name) return type.dtype;
  }
  return {};
}

Sizes contiguous_strides(const Sizes& sizes) {
  Sizes strides(sizes.size(), Size(1));
  for (std::size_t axis = sizes.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * sizes[axis - 1];
  return strides;
}

View View::moved(int from, int to) const {
  check_axis(*this, from);
  View view = *this;
  view.sizes.erase(view.sizes.begin() + from);
  view.strides.erase(view.strides.begin() + from);
  return with_axis(view, to, sizes[from], strides[from]);
}

View View::narrowed(int axis, const Size& first, const Size& count) const {
  check_axis(*this, axis);
  View view = *this;
  view.byte_offset = byte_offset + first * strides[axis] * element_bytes(dtype);
  view.sizes[axis] = count;
  return view;
}

View View::split(int axis, const Size& inner) const {
  const View inner_part = narrowed(axis, 0, inner);
  return with_axis(inner_part, axis, sizes[axis] / inner, strides[axis] * inner);
}

View View::unsqueezed(int axis) const { return with_axis(*this, axis, 1, 0); }

Tensor form_of(const View& view, const std::vector<Index>& variables) {
  Tensor form{nullptr, view.dtype, {}, {}};
  for (std::size_t axis = 0; axis < view.sizes.size(); ++axis) {
    form.sizes.insert(form.sizes.rank(), view.sizes[axis].value(variables));
    form.strides.insert(form.strides.rank(), view.strides[axis].value(variables));
  }
  return form;
}

bool has_form(const Tensor& tensor, const Tensor& form) {
  if (!(tensor.dtype == form.dtype && tensor.sizes == form.sizes)) return false;
  for (int axis = 0; axis < form.rank(); ++axis) {
    if (form.sizes[axis] != 1 && tensor.strides[axis] != form.strides[axis]) return false;
  }
  return true;
}

}  // namespace imbrex::plan
