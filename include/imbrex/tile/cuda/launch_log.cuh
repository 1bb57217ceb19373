// If IMBREX_LAUNCH_LOG names a file, each launch adds a line to it with the kernel's mangled type.
#pragma once

#include <cstdlib>
#include <fstream>
#include <typeinfo>

namespace imbrex::tile::cuda {

inline void log_launch(const std::type_info& kernel) {
  static const char* const path = std::getenv("IMBREX_LAUNCH_LOG");  // NOLINT(concurrency-mt-unsafe)
  if (path != nullptr) std::ofstream(path, std::ios::app) << kernel.name() << '\n';
}

}  // namespace imbrex::tile::cuda
