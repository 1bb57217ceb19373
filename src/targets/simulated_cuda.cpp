// The CUDA schedules on the simulator, which is told what memory each call may touch.
#include "targets/simulated_cuda.h"

#include "imbrex/tile/cuda/schedules.cuh"
#include "sim/cuda/lent_memory.h"

namespace imbrex {
namespace {

using Real = tile::cuda::Schedules<kernels::Epilogues<float>>;
using sim::cuda::LentMemory;

template <class Body, class Work, Launch<Body, Work> Schedule>
void checked(const Context& context, const Body& body, const Work& work) {
  Schedule(LentMemory(context, work).context(), body, work);
}

template <class Work, void (*Service)(const Context&, const Work&)>
void checked_service(const Context& context, const Work& work) {
  Service(LentMemory(context, work).context(), work);
}

struct Schedules {
  template <class Body>
  static constexpr auto map = &checked<Body, tile::Work, Real::map<Body>>;
  template <class Body>
  static constexpr auto rows = &checked<Body, tile::Work, Real::rows<Body>>;
  template <class Epilogue>
  static constexpr auto gemm = &checked<Epilogue, tile::GemmWork, Real::gemm<Epilogue>>;
  template <class Body>
  static constexpr auto attention = &checked<Body, tile::AttentionWork, Real::attention<Body>>;
  template <class Body>
  static constexpr auto attention_backward =
      &checked<Body, tile::AttentionBackwardWork, Real::attention_backward<Body>>;
};

}  // namespace

const Target& simulated_cuda_target() {
  static constexpr Target target{
      Schedules{},
      {nullptr, tile::cuda::architecture, checked_service<tile::IndexWork, tile::cuda::check_indices>,
       checked_service<tile::LinkWork, tile::cuda::link_rows>}};
  return target;
}

}  // namespace imbrex
