// The library's own exceptions.
#pragma once

#include <stdexcept>

#include "imbrex/tile/base.h"

namespace imbrex {

// A wrong shape, type or value. The message names the operator and the argument.
class IMBREX_API ArgumentError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace tile {

// A tuner passes over sizes that are refused in this way.
class IMBREX_API TilesTooLarge : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tile
}  // namespace imbrex
