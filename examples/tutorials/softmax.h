// A `rows` kernel is a function of whole rows. Expressions are lazy: each reduction, `keep` or `store` is one pass.
#pragma once

#include <imbrex/language.h>

using namespace imbrex::language;

struct Softmax : Rows<In<float>, Scratch, Out<float>> {
  IMBREX_KERNEL void operator()(auto x, auto spare, auto y) const {
    const auto weights = keep(spare, exp(x - row_max(x)));  // or the next two passes would each compute them
    store(y = weights * (1.F / row_sum(weights)));
  }
};
