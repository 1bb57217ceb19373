// Packs an input that is still to be computed, a band of rows at a time.
#pragma once

#include "imbrex/tile/cpu/gemm/packed.h"
#include "imbrex/tile/cpu/shared_input_work.h"

namespace imbrex::tile::cpu {

// Each task computes its rows, packs them, and then calls visit(rows, their values as steps by lines).
template <class Visit>
void pack_pending(const Context& context, PendingInput& input, const Packing& packing, const PackedMatrix& packed,
                  Visit visit) {
  constexpr Index band_elements = 32 << 10;  // They fit L2 beside their sources, and make the cost of a call small.
  const Index rows = packed.source.lines, size_k = packed.size_k, unit = std::lcm(packing.panel_lines, Index{width});
  const int workers = workers_for(context, ceil_div(rows, unit), rows * size_k);
  const Index band = std::max<Index>(1, std::min(band_elements / size_k, rows / (Index{2} * workers)) / unit) * unit;
  const Index band_floats = round_up(band * size_k, line_floats);
  packed.clear_flags();
  Temporaries temporaries(context);
  const WorkerScratch scratch(temporaries, workers, band_floats + packing_scratch(packing.group_lines));
  for_each_task(context, ceil_div(rows, band), workers, [&](Index task, int worker) {
    const Span some{task * band, std::min(band, rows - task * band)};
    const AnyMatrix values{input.call_compute_band(input, some, scratch[worker]), 1, size_k,
                           packed.source.matrix.format};
    for (Index done = 0; done < some.count; done += packing.group_lines) {
      const Span lines{some.first + done, std::min(packing.group_lines, some.count - done)};
      for (Index block = 0; block < packed.blocks; ++block) {
        packing.pack(packed.part({lines, block}, values.from(block * packed.block_k, done)), {{0, lines.count}, 0}, {},
                     scratch[worker] + band_floats);
      }
    }
    visit(some, values);
  });
  input.finish_bands();
}

}  // namespace imbrex::tile::cpu
