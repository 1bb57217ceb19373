#include "runtime/model.h"

#include "targets/target.h"

namespace imbrex {
namespace {

const Target& modelled_target() {
  const Target& target = target_of({});
  if (target.modelled_seconds == nullptr) throw std::runtime_error("this target has no cycle model");
  return target;
}

}  // namespace

double modelled_seconds() { return modelled_target().modelled_seconds(); }
void set_model(const ModelSettings& settings) { modelled_target().set_model(settings); }
std::vector<std::string> assumed_costs() { return modelled_target().assumed_costs(); }

}  // namespace imbrex
