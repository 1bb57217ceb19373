// The cycle model of a simulated target, for the benchmark and the tests. Each call throws if the target has none.
#pragma once

#include <string>
#include <vector>

#include "imbrex/tensor.h"

namespace imbrex {

struct ModelSettings {
  int groups;
  bool double_buffers;
  std::vector<std::string> doubled_costs;
};

// The time that all kernels so far would have taken.
IMBREX_API double modelled_seconds();

IMBREX_API void set_model(const ModelSettings& settings);
IMBREX_API std::vector<std::string> assumed_costs();

}  // namespace imbrex
