// This replaces runtime/targets.cpp, since a Sunway program is linked statically, with this one target.
#include "imbrex/runtime.h"
#include "targets/target.h"

namespace imbrex {

std::string target_name() { return "sunway"; }
std::vector<std::string> available_targets() { return {target_name()}; }
const Target& target_of(const Context& /*context*/) { return *imbrex_target(); }

}  // namespace imbrex
