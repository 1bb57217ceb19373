#pragma once

#include "ops/check.h"
#include "targets/target.h"

namespace imbrex::ops {

inline void check_target(const Context& context, const Check& check, const CompiledKernel& kernel) {
  if (kernel.is_for_device != has_device_memory(context))
    check.fail(kernel.is_for_device ? "it was compiled for a GPU, but the context names none"
                                    : "it was not compiled for the context's GPU");
}

}  // namespace imbrex::ops
