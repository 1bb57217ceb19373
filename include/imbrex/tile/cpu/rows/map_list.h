// Runs one `map` body on many flat tensors in one parallel region, as an optimiser's step needs.
//
// The tensors are laid end to end, and a task is a fixed length of that line. So a large tensor is shared among the
// workers, and many small ones make one task.
#pragma once

#include "imbrex/tile/cpu/rows/map.h"

namespace imbrex::tile::cpu {

class MapListSchedule {
 public:
  MapListSchedule(const TileFunction& function, const MapListWork& work)
      : function_(function),
        work_(work),
        buffers_(std::count_if(work.formats, work.formats + function.operands,
                               [](Format format) { return format != Format::float32; })) {}

  void run(const Context& context) const {
    constexpr Index task_elements = elements_per_worker / 2;
    Temporaries temporaries(context);
    // Each tensor starts on a whole cache line, so that two tasks do not write the same one.
    auto* starts = temporaries.take<Index>(work_.count + 1);
    starts[0] = 0;
    for (Index i = 0; i < work_.count; ++i)
      starts[i + 1] = starts[i] + round_up(work_.entries[i].elements, line_floats);
    const Index total = starts[work_.count], tasks = ceil_div(total, task_elements);
    const int workers = workers_for(context, tasks, total);
    const WorkerScratch scratch(temporaries, workers, buffers_ * staged_elements);
    for_each_task(context, tasks, workers, [&](Index task, int worker) {
      const Index first = task * task_elements, end = std::min(first + task_elements, total);
      for (Index i = std::upper_bound(starts, starts + work_.count, first) - starts - 1; starts[i] < end; ++i) {
        const FlatOperands& entry = work_.entries[i];
        run_part(entry, std::max<Index>(first - starts[i], 0), std::min(end - starts[i], entry.elements),
                 scratch[worker]);
      }
    });
  }

 private:
  void run_part(const FlatOperands& entry, Index first, Index end, float* buffer) const {
    const Index length = buffers_ > 0 ? staged_elements : end - first;
    for (; first < end; first += length) {
      TileOperand tile[max_operands] = {};
      for (int i = 0; i < function_.operands; ++i) tile[i] = {entry.data[i], first, 0, 1, work_.formats[i], false};
      function_(tile, 1, std::min(length, end - first), buffer);
    }
  }

  const TileFunction& function_;
  const MapListWork& work_;
  Index buffers_;  // So many operands are staged.
};

template <class Body>
void map_list(const Context& context, const Body& body, const MapListWork& work) {
  MapListSchedule(tile_function(body, typename Body::Operands{}), work).run(context);
}

}  // namespace imbrex::tile::cpu
