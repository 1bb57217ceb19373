// Compiled once for each simulated architecture.
#include "sim/cuda/device.h"
#include "targets/simulated_cuda.h"

const imbrex::Target* imbrex_target() {
  imbrex::sim::cuda::Device::usual_architecture = IMBREX_ARCHITECTURE;
  return &imbrex::simulated_cuda_target();
}
