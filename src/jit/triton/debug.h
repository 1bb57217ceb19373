// tl.device_print, in the form that it has on a GPU.
#pragma once

#include <cstdio>
#include <initializer_list>
#include <iomanip>
#include <sstream>

#include "jit/triton/program.h"

namespace imbrex::triton {

// Prints in one call, so that lines from several threads do not mix.
inline void print(const ProgramBase& program, const std::string& text) {
  std::printf("pid (%d, %d, %d)%s\n", program.id(0), program.id(1), program.id(2), text.c_str());
  static_cast<void>(std::fflush(stdout));
}

// `index` has the coordinate and the size of each axis.
template <class T>
void print(const ProgramBase& program, const char* label, std::initializer_list<Pair<int>> index, T x, bool in_hex) {
  std::ostringstream line;
  line << " idx (";
  for (const Pair<int>& axis : index) {
    const auto digits = static_cast<int>(std::to_string(axis.second - 1).size());
    line << (&axis == index.begin() ? "" : ", ") << std::setw(digits) << axis.first;
  }
  line << ')' << label;
  if (in_hex && !std::is_pointer_v<T>) {
    line << "0x" << std::hex << std::setfill('0') << std::setw(2 * sizeof x) << u64{bitcast<Bits<T>>(x)};
  } else if constexpr (std::is_pointer_v<T>) {
    line << static_cast<const void*>(x);
  } else if constexpr (std::is_integral_v<T>) {
    line << +x;
  } else {
    line << std::fixed << to<f64>(x);
  }
  print(program, line.str());
}

}  // namespace imbrex::triton
