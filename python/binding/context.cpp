#include "context.h"

#ifndef _WIN32
#include <pthread.h>
#endif

#include <cstdlib>

#include "imbrex/runtime.h"
#include "thread_model.h"

namespace imbrex::binding {
namespace {

std::int32_t (*torch_parallel_for)(Index begin, Index end, Index grain, Threads::Task task, void* state) = nullptr;
std::int32_t (*torch_get_num_threads)(std::uint32_t* count) = nullptr;

thread_local HostWorkspace host_workspace;

Threads torch_threads() {
  std::uint32_t threads = 1;
  torch_get_num_threads(&threads);
  const auto run = [](Index workers, Threads::Task task, void* state) {
    if (torch_parallel_for(0, workers, 1, task, state) != 0)
      throw std::runtime_error("PyTorch could not start its threads");
  };
  return {static_cast<int>(threads), run};
}

}  // namespace

void set_precision(Context& context, std::string_view name) {
  if (name == "high") {
    context.precision = Precision::high;
  } else if (name == "int8") {
    context.precision = Precision::int8;
    context.forces_int8 = is_forced();
  } else if (name == "e4m3" || name == "e5m2") {
    context.fp8 = name == "e4m3" ? NumberFormat::e4m3 : NumberFormat::e5m2;
  } else if (name != "highest") {
    throw ArgumentError("precision must be highest, high, int8, e4m3 or e5m2, but is " + std::string(name));
  }
}

CallContext::CallContext(const Device* device, std::string_view precision) {
  context_.threads = thread_model.threads > 0 ? modelled_threads() : torch_threads();
  context_.counts = &counts;
  set_precision(context_, precision);
  if (device == nullptr) {
    context_.workspace = &host_workspace;
    context_.weight_cache = &resident_weights();
    return;
  }
  device_workspace_.empty = device->empty;
  context_.workspace = &device_workspace_;
  context_.stream = reinterpret_cast<void*>(device->stream);  // NOLINT(performance-no-int-to-ptr)
  context_.gpu = device->index;
  context_.is_deterministic = device->is_deterministic;
}

void use_torch_threads(std::uintptr_t parallel_for, std::uintptr_t get_num_threads) {
  // NOLINTBEGIN(performance-no-int-to-ptr)
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
  // NOLINTEND(performance-no-int-to-ptr)
}

// It is never destroyed, since other threads may still be at work when the process exits.
ResidentWeights& resident_weights() {
  static ResidentWeights* const weights = [] {
#ifndef _WIN32
    const auto unlock = [] { resident_weights().unlock(); };
    pthread_atfork([] { resident_weights().lock(); }, unlock, unlock);
#endif
    return new ResidentWeights();
  }();
  return *weights;
}

void release_host_workspace() { host_workspace.release(); }

bool is_forced() {
  const char* value = std::getenv("IMBREX_FORCE");  // NOLINT(concurrency-mt-unsafe): only Python sets it
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace imbrex::binding
