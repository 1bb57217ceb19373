#include <cstring>

#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

void binary(const Context& context, const Check& check, const Kernel<tile::Work>& kernel, const Tensor& input,
            const Tensor& other, const Tensor& out) {
  if (!broadcast(input.sizes, other.sizes)) {
    check.fail("other must broadcast with input's shape " + describe(input.sizes) + ", but has " +
               describe(other.sizes));
  }
  check.broadcasts("input", input, out.sizes);
  check.broadcasts("other", other, out.sizes);
  check.type("out", out);
  map(context, kernel, {input, other, out});
}

// Copies the elements as they are, one contiguous run at a time. Both tensors have the same sizes.
void copy_bytes(const Tensor& input, const Tensor& out) {
  if (is_contiguous(input) && is_contiguous(out)) {
    std::memcpy(out.data, input.data, static_cast<std::size_t>(out.elements()) * (out.dtype.bits / 8));
    return;
  }
  if (out.rank() > 1) {
    for (Index i = 0; i < out.sizes[0]; ++i) copy_bytes(input.selected(0, i), out.selected(0, i));
    return;
  }
  const Index bytes = out.dtype.bits / 8;
  for (Index i = 0; i < out.sizes[0]; ++i) {
    std::memcpy(static_cast<char*>(out.data) + i * out.strides[0] * bytes,
                static_cast<const char*>(input.data) + i * input.strides[0] * bytes, static_cast<std::size_t>(bytes));
  }
}

Tensor expanded(Tensor tensor, const Dims& sizes) {
  while (tensor.rank() < sizes.rank()) tensor = tensor.unsqueezed(0);
  for (int axis = 0; axis < sizes.rank(); ++axis) {
    if (tensor.sizes[axis] == 1) tensor.strides[axis] = 0;
  }
  tensor.sizes = sizes;
  return tensor;
}

}  // namespace

void copy(const Context& context, const Tensor& input, const Tensor& out) {
  const Check check("copy");
  const bool has_kernel = out.dtype == float32 || out.is_half();
  if (!has_kernel && out.dtype.bits % 8 == 0 && !target_of(context).traits.has_device_memory) {
    check.broadcasts("input", input, out.sizes, out.dtype);
    if (out.elements() > 0) copy_bytes(expanded(input, out.sizes), out);
    return;
  }
  check.broadcasts("input", input, out.sizes);
  check.type("out", out);
  map(context, kernels::Copy<float>{}, {input, out});
}

void add(const Context& context, const Tensor& input, const Tensor& other, float alpha, const Tensor& out) {
  binary(context, Check("add"), kernels::Add<float>{alpha}, input, other, out);
}

void mul(const Context& context, const Tensor& input, const Tensor& other, const Tensor& out) {
  binary(context, Check("mul"), kernels::Mul<float>{}, input, other, out);
}

void dropout(const Context& context, const Tensor& input, const Dropout& dropout, const Tensor& out) {
  const Check check("dropout");
  check.type("input", input);
  check.shape("out", out, input.sizes);
  const std::uint64_t* seed = check.seed("p", dropout);
  if (seed == nullptr) return copy(context, input, out);
  const kernels::DropoutFactor factor(dropout.probability);
  if (!dropout.skipped_rows)
    return map(context, kernels::Dropout<float>{factor}, {input, positions(input.sizes), out}, seed);
  check.least_rank("input", input, 1);
  check.shape("skipped_rows", *dropout.skipped_rows, input.sizes.without_last(1), int64);
  rows(context, kernels::PackedDropout<float>{factor}, input.sizes,
       {input, positions(input.sizes), dropout.skipped_rows, out}, seed);
}

void rotary(const Context& context, const Tensor& input, const Tensor& cos, const Tensor& sin, bool transposed,
            const Tensor& out) {
  const Check check("rotary");
  check.least_rank("input", input, 1);
  const Index size = input.sizes[-1];
  if (size % 2 != 0) check.fail("input must have an even last size, but has shape " + describe(input.sizes));
  for (const auto& [name, table] : {std::pair("cos", cos), std::pair("sin", sin)}) {
    check.least_rank(name, table, 1);
    check.shape(name, table, table.sizes.without_last(1) + Dims{size});
    check.broadcasts(name, table, input.sizes);
  }
  check.shape("out", out, input.sizes);
  const auto half = [&](const Tensor& tensor, bool second) {
    return tensor.narrowed(-1, second ? size / 2 : 0, size / 2);
  };
  map(context, kernels::Rotary<float>{transposed ? -1.F : 1.F},
      {half(input, false), half(input, true), half(cos, false), half(cos, true), half(sin, transposed),
       half(sin, !transposed), half(out, false), half(out, true)});
}

}  // namespace imbrex::ops
