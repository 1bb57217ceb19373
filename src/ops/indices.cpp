#include "ops/indices.h"

#include <algorithm>
#include <utility>

#include "targets/target.h"

namespace imbrex::ops {

void check_indices(const Context& context, const Check& check, const char* name, const Tensor& indices, Index count,
                   std::optional<Index> allowed, Index* flat) {
  check.type(name, indices, int64);
  if (indices.elements() == 0) return;
  const tile::Shape shape = shape_of(indices.sizes);
  const tile::View view = view_of(indices);
  if (has_device_memory(context) && (count > 0 || allowed))
    return target_of(context).check_indices(context, {shape, view, count, allowed.value_or(0), flat});

  const auto refuse = [&](const std::string& found) {
    check.fail_range(name + (" must hold indices in [0, " + std::to_string(count) + ")") +
                     (allowed ? " or " + std::to_string(*allowed) : "") + ", but " + found);
  };
  if (has_device_memory(context)) refuse("there are none");
  for (Index entry = 0; entry < shape.batch(); ++entry) {
    const auto matrix = view.matrix<const Index>(shape, entry);
    for (Index row = 0; row < shape.rows(); ++row) {
      for (Index column = 0; column < shape.columns(); ++column) {
        const Index index = *matrix.at(row, column);
        if ((index < 0 || index >= count) && index != allowed) refuse("holds " + std::to_string(index));
        if (flat != nullptr) *flat++ = index;
      }
    }
  }
}

void link_rows(const Context& context, const tile::LinkWork& work) {
  if (work.words == 0) return;
  if (has_device_memory(context)) return target_of(context).link_rows(context, work);
  std::fill_n(work.first, work.words, -1);
  for (Index token = 0; token < work.tokens; ++token) {
    const Index word = work.indices[token];
    if (word != work.skipped) work.next[token] = std::exchange(work.first[word], token);
  }
}

}  // namespace imbrex::ops
