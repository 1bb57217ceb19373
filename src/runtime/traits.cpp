#include "imbrex/runtime.h"
#include "targets/target.h"

namespace imbrex {

TargetTraits target_traits(const Context& context) { return target_of(context).traits; }

bool gpu_has_fp8(const Context& context) { return has_device_memory(context) && target_of(context).has_fp8(context); }

}  // namespace imbrex
