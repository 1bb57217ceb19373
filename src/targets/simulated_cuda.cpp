#include "targets/simulated_cuda.h"

#include "targets/simulated_schedules.h"

namespace imbrex {
namespace {

template <class Work, void (*Service)(const Context&, const Work&)>
void service(const Context& context, const Work& work) {
  Service(sim::cuda::MemoryGuard(context, work).context(), work);
}

template <class... Updates>
Target make_target(List<Updates...> /*updates*/) {
  Target target{
      SimulatedSchedules<kernels::Epilogues<float>>{},
      with_gpu_traits({nullptr, nullptr, tile::cuda::architecture, service<tile::IndexWork, tile::cuda::check_indices>,
                       service<tile::LinkWork, tile::cuda::link_rows>, tile::cuda::has_fp8},
                      tile::cuda::largest_head)};
  (target.set(&guarded<Updates, tile::MapListWork, tile::cuda::map_list<Updates>>), ...);
  return target;
}

}  // namespace

const Target& simulated_cuda_target() {
  static const Target target = make_target(kernels::Updates<float>{});
  return target;
}

}  // namespace imbrex
