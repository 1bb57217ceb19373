// Finds the target modules beside this library, and loads one.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <functional>

#include "imbrex/runtime.h"
#include "imbrex/tile/cpu/isa/processor.h"
#include "runtime/shared_library.h"
#include "targets/target.h"

namespace imbrex {
namespace {

std::vector<std::string> targets_of_this_processor() {
  std::vector<std::string> names;
  if (tile::cpu::isa::processor().avx512) names.emplace_back("avx512");
  if (tile::cpu::isa::processor().avx2) names.emplace_back("avx2");
#ifdef __aarch64__
  names.emplace_back("neon");
#endif
  names.emplace_back("generic");
  names.insert(names.end(), {"checked", "sim-sm80", "sim-sm90", "sim-sm100", "sim-sm70", "sim-sm75", "sim-sunway",
                             "wide"});  // built only on request
  return names;
}

std::string module_path(const std::string& name) {
  return folder_of_library(reinterpret_cast<void*>(&module_path)) + "imbrex-" + name + ".so";
}

const Target* open_module(const std::string& name) {
  return load_function<decltype(imbrex_target)>(module_path(name), "imbrex_target", "its target '" + name + "'")();
}

bool is_installed(const std::string& name) {
  return std::filesystem::exists(std::filesystem::u8path(module_path(name)));
}

struct Loaded {
  std::string name;
  const Target* target;
};

Loaded load() {
  const std::vector<std::string> names = available_targets();
  if (names.empty())
    throw std::runtime_error("imbrex is not completely installed: " + module_path("generic") + " is missing");
  const char* asked = std::getenv("IMBREX_TARGET");  // NOLINT(concurrency-mt-unsafe): nothing here sets it
  const std::string name = asked != nullptr && *asked != '\0' ? asked : names.front();
  if (std::find(names.begin(), names.end(), name) == names.end()) {
    std::string list;
    for (const std::string& other : names) list += (list.empty() ? "" : ", ") + other;
    throw std::runtime_error("IMBREX_TARGET is '" + name + "', but the targets that can run here are: " + list);
  }
  return {name, open_module(name)};
}

const Loaded& loaded() {
  static const Loaded chosen = load();
  return chosen;
}

}  // namespace

std::vector<std::string> available_targets() {
  std::vector<std::string> names = targets_of_this_processor();
  names.erase(std::remove_if(names.begin(), names.end(), std::not_fn(is_installed)), names.end());
  return names;
}

std::string target_name() { return loaded().name; }

bool has_cuda() { return is_installed("cuda"); }

int gpu_architecture(const Context& context) {
  return has_device_memory(context) ? target_of(context).architecture(context) : 0;
}

double run_at_peak(const Context& context) {
  const auto run = target_of(context).run_at_peak;
  return run ? run(context) : 0;
}

const tile::cpu::Drivers& cpu_drivers() {
  const auto drivers = loaded().target->drivers;
  if (drivers == nullptr) throw std::runtime_error("a kernel for the CPU cannot run on the target " + target_name());
  return drivers();
}

const Target& target_of(const Context& context) {
  if (context.gpu < 0) return *loaded().target;
  if (static const bool built = has_cuda(); !built) throw std::runtime_error("imbrex was built without CUDA");
  static const Target* const cuda = open_module("cuda");
  return *cuda;
}

}  // namespace imbrex
