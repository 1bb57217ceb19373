// What a CPU's own target is asked to do for products that read one input. The operators fill this struct in, so this
// header includes no instruction set.
#pragma once

#include <utility>

#include "imbrex/tile/work.h"

namespace imbrex::tile {

// A contiguous A whose memory exists, and whose values are still to be computed.
class PendingInput {
 public:
  enum class State : std::uint8_t { waiting, consumed, in_place };  // A consumed one has existed only in bands.

  virtual ~PendingInput() = default;

  // Any thread may call these two, on rows of its own. The first puts rows that are `spacing` apart in their places.
  // The second returns where it has put a band, which may be `scratch`.
  virtual void compute(Span rows, Index spacing) const = 0;
  virtual void* compute_band(Span rows, void* scratch) const = 0;

  virtual void finish_bands() = 0;                    // Says that every row has been in a band.
  virtual void complete(const Context& context) = 0;  // Puts all the rows in their places, unless they are there.

  State state = State::waiting;

  // A target calls the functions that may throw through these.
  Foreign<void(const PendingInput&, Span, Index)> call_compute = [](const PendingInput& self, Span rows,
                                                                    Index spacing) { self.compute(rows, spacing); };
  Foreign<void*(const PendingInput&, Span, void*)> call_compute_band =
      [](const PendingInput& self, Span rows, void* scratch) { return self.compute_band(rows, scratch); };
  Foreign<void(PendingInput&, const Context&)> call_complete = [](PendingInput& self, const Context& context) {
    self.complete(context);
  };
};

// Returns the context's pending input, unless there is none or all of it is in memory by now.
inline PendingInput* missing_input(const Context& context) {
  PendingInput* input = context.pending_input;
  return input != nullptr && input->state != PendingInput::State::in_place ? input : nullptr;
}

// Whatever reads all of a product's A where it lies has to call this first.
inline void complete_input(Context context) {
  if (PendingInput* input = std::exchange(context.pending_input, nullptr)) input->call_complete(*input, context);
}

struct SharedInputWork {
  GemmWork product;                                      // This is one of them. Only A's data has to exist.
  Foreign<void(const void* state, const Context&)> use;  // It runs them all, and must not write to A.
  const void* state;
};

}  // namespace imbrex::tile
