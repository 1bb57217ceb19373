#include "ops/routing.h"

#include <algorithm>
#include <cmath>

#include "ops/check.h"
#include "targets/target.h"

namespace imbrex::ops {
namespace {

constexpr DType int32{DType::Kind::signed_integer, 32};

// Gives access to a tensor of one dimension, once its type and its length are checked.
template <class T>
class HostList {
 public:
  HostList(const Check& check, const char* name, const Tensor& tensor, DType type, Index length)
      : data_(static_cast<T*>(tensor.data)) {
    check.shape(name, tensor, {length}, type);
    if (tensor.is_half()) check.fail(name + std::string(" must be float32"));
    stride_ = tensor.strides[0];
  }

  T& operator[](Index place) const { return data_[place * stride_]; }

 private:
  T* data_;
  Index stride_ = 0;
};

Check on_host(const Context& context, const char* name) {
  const Check check(name);
  if (target_of(context).traits.has_device_memory) check.fail("its tensors must be in the host's memory");
  return check;
}

// `listed` has a row for each index, and the indices choose among the rows of `whole`.
template <class CopyRow>
void for_each_index(const Check& check, const Tensor& indices, const Tensor& listed, const Tensor& whole, Index lowest,
                    CopyRow copy_row) {
  const Index count = indices.elements(), rows = whole.sizes[0];
  const HostList<const Index> list(check, "indices", indices, int64, count);
  check.shape("the listed rows", listed, Dims{count} + whole.sizes.last(whole.rank() - 1), listed.dtype);
  for (Index place = 0; place < count; ++place) {
    const Index index = list[place];
    if (index < lowest || index >= rows)
      check.fail_range("index " + std::to_string(index) + " is out of bounds for " + std::to_string(rows) + " rows");
    copy_row(listed.selected(0, place), whole.selected(0, index < 0 ? index + rows : index));
  }
}

}  // namespace

void sort_indices(const Context& context, const Tensor& input, bool is_stable, const Tensor& out, const Tensor& order) {
  const Check check = on_host(context, "sort_indices");
  const Index count = input.elements();
  const HostList<const Index> from(check, "input", input, int64, count);
  const HostList<Index> values(check, "out", out, int64, count), places(check, "order", order, int64, count);
  Temporaries temporaries(context);
  auto* pairs = temporaries.take<Pair<Index>>(count);
  for (Index i = 0; i < count; ++i) pairs[i] = {from[i], i};
  // PyTorch calls the same function, so with the same standard library even the ties fall as they do there.
  const auto is_less = [](const Pair<Index>& a, const Pair<Index>& b) { return a.first < b.first; };
  const auto is_less_or_earlier = [](const Pair<Index>& a, const Pair<Index>& b) {
    return a.first < b.first || (a.first == b.first && a.second < b.second);
  };
  is_stable ? std::sort(pairs, pairs + count, is_less_or_earlier) : std::sort(pairs, pairs + count, is_less);
  for (Index i = 0; i < count; ++i) {
    values[i] = pairs[i].first;
    places[i] = pairs[i].second;
  }
}

void floor_divide_indices(const Context& context, const Tensor& input, Index divisor, const Tensor& out) {
  const Check check = on_host(context, "floor_divide_indices");
  if (divisor <= 0) check.fail("divisor must be positive, but is " + std::to_string(divisor));
  const Index count = input.elements();
  const HostList<const Index> from(check, "input", input, int64, count);
  const HostList<Index> to(check, "out", out, int64, count);
  for (Index i = 0; i < count; ++i) to[i] = from[i] / divisor - (from[i] % divisor < 0 ? 1 : 0);
}

void indices_to_float(const Context& context, const Tensor& input, const Tensor& out) {
  const Check check = on_host(context, "indices_to_float");
  const Index count = input.elements();
  const HostList<const Index> from(check, "input", input, int64, count);
  const HostList<float> to(check, "out", out, float32, count);
  for (Index i = 0; i < count; ++i) to[i] = static_cast<float>(from[i]);
}

void histogram(const Context& context, const Tensor& input, float low, float high, const Tensor& out) {
  const Check check = on_host(context, "histogram");
  const Index count = input.elements(), bins = out.elements();
  if (bins == 0 || low >= high || !std::isfinite((high - low) * static_cast<float>(bins)))
    check.fail("there must be bins, and a finite range from low up to high");
  const HostList<const float> from(check, "input", input, float32, count);
  const HostList<float> counts(check, "out", out, float32, bins);
  for (Index bin = 0; bin < bins; ++bin) counts[bin] = 0;
  for (Index i = 0; i < count; ++i) {
    const float x = from[i];
    if (x >= low && x <= high)
      counts[std::min(static_cast<Index>((x - low) * static_cast<float>(bins) / (high - low)), bins - 1)] += 1;
  }
}

void accumulate_counts(const Context& context, const Tensor& input, const Tensor& out) {
  const Check check = on_host(context, "accumulate_counts");
  const Index count = input.elements();
  const HostList<const float> from(check, "input", input, float32, count);
  const HostList<std::int32_t> to(check, "out", out, int32, count);
  Index total = 0;
  for (Index i = 0; i < count; ++i) {
    if (std::isnan(from[i]) || std::abs(from[i]) >= 0x1p31F) check.fail_range("input must hold counts that fit int32");
    total += static_cast<Index>(from[i]);
    to[i] = static_cast<std::int32_t>(total);
  }
}

void index_rows(const Context& context, const Tensor& input, const Tensor& indices, const Tensor& out) {
  for_each_index(on_host(context, "index_rows"), indices, out, input, -input.sizes[0],
                 [&](const Tensor& listed, const Tensor& chosen) { copy(context, chosen, listed); });
}

void index_copy_rows(const Context& context, const Tensor& input, const Tensor& indices, const Tensor& out) {
  for_each_index(on_host(context, "index_copy_rows"), indices, input, out, 0,
                 [&](const Tensor& listed, const Tensor& chosen) { copy(context, listed, chosen); });
}

}  // namespace imbrex::ops
