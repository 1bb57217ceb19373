// Lets a norm or an activation run inside the matmul that reads its result.
//
// The matmul's packing tasks compute a band of rows each, and round it while it is in their cache. If nothing else
// reads the result, it never reaches memory. Each row is computed by the operator itself, so it has its usual bits.
#pragma once

#include <functional>

#include "imbrex/table.h"
#include "imbrex/tile/cpu/shared_input_work.h"
#include "ops/layout.h"

namespace imbrex::ops {

class PendingRows final : public tile::PendingInput {
 public:
  using Reader = std::function<void(const Context& context, tile::Span rows, const Tensor& values)>;

  // `producer` has row parameters. `is_read_later` says whether anything but the matmul needs its result.
  PendingRows(const Operator& producer, std::vector<Value> arguments, bool is_read_later);

  // Says whether a producer's result is long enough to be left pending. A matmul of fewer rows may copy its input.
  static bool has_enough_rows(const Tensor& result) {
    return result.rank() > 1 && result.sizes.without_last(1).product() >= 32;
  }

  // Says whether the consumer's input is the producer's whole result, and the two can run at once in bands of rows.
  // Throws if the producer refuses its arguments, which it must not do later, on another thread.
  bool can_feed(const Operator& consumer, const std::vector<Value>& arguments) const;

  // Returns the context's pending input, or null.
  static PendingRows* of(const Context& context) { return static_cast<PendingRows*>(context.pending_input); }

  // The reader is called with every row at least once, as a matrix, before the matmul's epilogue runs.
  void set_reader(Reader reader) { reader_ = std::move(reader); }

  void compute(tile::Span rows, Index spacing) const override;
  void* compute_band(tile::Span rows, void* scratch) const override;
  void finish_bands() override;
  void complete(const Context& context) override;

 private:
  bool works_on_single_rows() const;
  bool shares_memory_with(const Operator& consumer, const std::vector<Value>& arguments) const;
  Tensor compute_into(const Context& context, tile::Span rows, Index spacing, void* to) const;

  const Operator& producer_;
  std::vector<Value> arguments_;
  // Each row parameter has its place, and its rows on one axis.
  std::vector<std::pair<std::size_t, Optional>> by_rows_;
  std::size_t result_place_;
  bool is_read_later_;
  Reader reader_;
};

}  // namespace imbrex::ops
