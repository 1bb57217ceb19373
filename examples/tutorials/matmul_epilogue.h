// An epilogue is a `map` body that gets a matrix product first, while that is still in cache or in registers.
#pragma once

#include <imbrex/language.h>

using namespace imbrex::language;

struct BiasLeakyRelu : Epilogue<In<float>, Out<float>> {
  float slope = 0.01F;

  IMBREX_KERNEL void operator()(auto product, auto bias, auto& y) const {
    const auto x = product + bias;
    y = where(x < 0.F, x * slope, x);
  }
};
