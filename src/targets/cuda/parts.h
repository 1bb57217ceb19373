// The CUDA target is compiled in parts, so that a build can use several cores. Each adds its kernels to the table.
#pragma once

#include "targets/target.h"

namespace imbrex::cuda_parts {

void add_maps(Target& target);
void add_rows(Target& target);
void add_gemms(Target& target);
void add_attention(Target& target);
void add_attention_backward(Target& target);

}  // namespace imbrex::cuda_parts
