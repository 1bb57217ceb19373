#pragma once

#include <stdexcept>

namespace imbrex::sim {

// Something that would be undefined on the real hardware.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

constexpr int poison = 0xff;  // NaN in every format

}  // namespace imbrex::sim
