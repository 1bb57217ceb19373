// A random number depends on the seed and the position alone, so no mask has to be stored.
#pragma once

#include <imbrex/language.h>

using namespace imbrex::language;

struct Dropout : Map<In<float>, Position, Out<float>>, Draws {
  float p = 0.5F;

  IMBREX_KERNEL void operator()(auto x, auto position, auto& y) const {
    y = x * where(random.uniform(position) < p, 0.F, 1.F / (1.F - p));
  }
};
