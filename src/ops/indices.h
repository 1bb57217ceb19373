// All that operators do with the values of an int64 tensor: on the calling thread, or else by the device.
#pragma once

#include "ops/check.h"
#include "ops/layout.h"

namespace imbrex::ops {

// Each must be in [0, count), or be `allowed`. If there is a `flat`, it gets them in order.
void check_indices(const Context& context, const Check& check, const char* name, const Tensor& indices, Index count,
                   std::optional<Index> allowed = {}, Index* flat = nullptr);

void link_rows(const Context& context, const tile::LinkWork& work);

}  // namespace imbrex::ops
