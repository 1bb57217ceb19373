// A `map` kernel is a function of elements. Each argument holds as many as the target computes at once.
#pragma once

#include <imbrex/language.h>

using namespace imbrex::language;

struct VectorAdd : Map<In<float>, In<float>, Out<float>> {
  IMBREX_KERNEL void operator()(auto a, auto b, auto& sum) const { sum = a + b; }
};
