// imbrex._native: tensors in, one call to an operator, on PyTorch's threads and without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "imbrex/ops.h"
#include "imbrex/runtime.h"
#include "imbrex/tile/cpu/isa/processor.h"
#include "imbrex/tile/room.h"
#include "kernel_module.h"
#include "runtime/model.h"
#include "tensor_caster.h"
#include "thread_model.h"
#include "torch_workspace.h"

namespace nb = nanobind;

namespace imbrex::binding {
namespace {

// From PyTorch's stable C interface. Python passes their addresses, so nothing links against PyTorch.
std::int32_t (*torch_parallel_for)(Index begin, Index end, Index grain, Threads::Task task, void* state) = nullptr;
std::int32_t (*torch_get_num_threads)(std::uint32_t* count) = nullptr;

thread_local HostWorkspace workspace;
thread_local TorchWorkspace gpu_workspace;
thread_local void* stream = nullptr;
thread_local bool is_deterministic = true;
thread_local Precision precision = Precision::highest;
thread_local NumberFormat fp8 = NumberFormat::none;
thread_local PrecisionCounts counts;

void connect(nb::handle tensor, nb::handle parameter, std::uintptr_t parallel_for, std::uintptr_t get_num_threads) {
  use_tensor_types(tensor, parameter);
  // NOLINTBEGIN(performance-no-int-to-ptr)
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
  // NOLINTEND(performance-no-int-to-ptr)
}

// Until the next such call on this thread. A simulated GPU has the index -1.
void use_gpu(int index, std::uintptr_t its_stream, nb::handle empty, bool repeats_bits) {
  is_deterministic = repeats_bits;
  gpu = index;
  stream = reinterpret_cast<void*>(its_stream);  // NOLINT(performance-no-int-to-ptr)
  gpu_workspace.empty = empty;
}

bool is_forced() {
  const char* value = std::getenv("IMBREX_FORCE");  // NOLINT(concurrency-mt-unsafe): only Python sets it
  return value != nullptr && std::string_view(value) == "1";
}

// Until the next such call on this thread.
void use_precision(std::string_view name) {
  precision = name == "int8" ? Precision::int8 : name == "high" ? Precision::high : Precision::highest;
  fp8 = name == "e4m3" ? NumberFormat::e4m3 : name == "e5m2" ? NumberFormat::e5m2 : NumberFormat::none;
}

// Calls `function` between the two callables of each pair. If those are not written in Python, no signal handler can
// run among them, so Ctrl-C never leaves a first without its second.
nb::object call_between(const nb::list& pairs, nb::handle function, const nb::tuple& args, const nb::dict& kwargs) {
  std::size_t entered = 0;
  const auto leave = [&] {
    while (entered > 0) pairs[--entered][1]();
  };
  try {
    for (; entered < pairs.size(); ++entered) pairs[entered][0]();
    nb::object result = nb::steal(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()));
    if (!result.is_valid()) throw nb::python_error();
    leave();
    return result;
  } catch (...) {
    leave();
    throw;
  }
}

Threads torch_threads() {
  std::uint32_t threads = 1;
  torch_get_num_threads(&threads);
  const auto run = [](Index workers, Threads::Task task, void* state) {
    if (torch_parallel_for(0, workers, 1, task, state) != 0)
      throw std::runtime_error("PyTorch could not start its threads");
  };
  return {static_cast<int>(threads), run};
}

Context torch_context() {
  Workspace* memory = gpu_workspace.empty ? static_cast<Workspace*>(&gpu_workspace) : &workspace;
  const Threads threads = thread_model.threads > 0 ? modelled_threads() : torch_threads();
  return {memory,          threads, stream, precision, &counts, gpu, fp8, precision == Precision::int8 && is_forced(),
          is_deterministic};
}

template <class>
auto any_argument() {
  return nb::arg().none();
}

template <class Result, class... Arguments>
void define(nb::module_& module, const char* name, Result (*operation)(const Context&, Arguments...)) {
  const auto call = [operation](Arguments... arguments) { return operation(torch_context(), arguments...); };
  module.def(name, call, any_argument<Arguments>()..., nb::call_guard<nb::gil_scoped_release, TimedOperator>());
}

// A struct that Python builds from its members, in order.
template <class Struct, class... Members>
void define_struct(nb::module_& module, const char* name) {
  const auto init = [](Struct* self, Members... members) { new (self) Struct{members...}; };
  nb::class_<Struct>(module, name).def("__init__", init, any_argument<Members>()...);
}

// One call for a whole group of parameters, whose step counts it advances.
void adamw(const Context& context, const ops::AdamWOptions& options, const std::vector<Tensor>& parameters,
           const std::vector<Tensor>& gradients, const std::vector<Tensor>& means, const std::vector<Tensor>& squares,
           const std::vector<Tensor>& largest_squares, const std::vector<HostTensor>& steps,
           const std::vector<Tensor>& compensations) {
  std::vector<ops::AdamWUpdate> updates;
  updates.reserve(parameters.size());
  std::size_t halves = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!(steps.at(i).dtype == float32) || steps[i].elements() != 1)
      throw ArgumentError("adamw: step must be one float32");
    const ops::Optional largest = largest_squares.empty() ? ops::Optional() : largest_squares.at(i);
    const ops::Optional compensation = parameters[i].is_half() ? compensations.at(halves++) : ops::Optional();
    updates.push_back({parameters[i], gradients.at(i), {means.at(i), squares.at(i), largest, 0, compensation}});
  }
  // One by one, since a parameter that is listed twice takes two steps.
  const auto count_of = [&](std::size_t i) -> float& { return *static_cast<float*>(steps[i].data); };
  for (std::size_t i = 0; i < updates.size(); ++i) updates[i].state.step = count_of(i) += 1;
  try {
    ops::adamw_all(context, options, updates);
  } catch (...) {
    for (std::size_t i = 0; i < updates.size(); ++i) count_of(i) -= 1;
    throw;
  }
}

void define_runtime(nb::module_& module) {
  module.def("connect", connect);
  module.def("target", target_name);
  module.def("available_targets", available_targets);
  module.def("has_cuda", has_cuda);
  module.def("is_amx_refused", [] { return tile::cpu::isa::processor().amx_bf16 && !tile::cpu::isa::may_use_tiles(); });
  module.def("use_gpu", use_gpu);
  module.def("use_host", [] { use_gpu(-1, 0, {}, true); });
  module.def("gpu_architecture", [] { return gpu_architecture(torch_context()); });
  module.def("gpu_has_fp8", [] { return gpu_has_fp8(torch_context()); });
  nb::class_<TargetTraits>(module, "TargetTraits")
      .def_ro("has_device_memory", &TargetTraits::has_device_memory)
      .def_ro("takes_16_bit_floats", &TargetTraits::takes_16_bit_floats)
      .def_ro("is_modelled", &TargetTraits::is_modelled)
      .def_ro("largest_head", &TargetTraits::largest_head)
      .def_ro("has_cpu_kernels", &TargetTraits::has_cpu_kernels);
  module.def("target_traits", [] { return target_traits(torch_context()); });
  module.def("are_plain", are_plain);
  module.def("are_plain_unless", are_plain_unless);
  module.def("is_forced", is_forced);
  module.def("call_between", call_between);
  module.def("modelled_seconds", modelled_seconds);
  module.def("assumed_costs", assumed_costs);
  module.def("set_model", [](int groups, bool double_buffers, std::vector<std::string> doubled) {
    set_model({groups, double_buffers, std::move(doubled)});
  });
  module.def("model_threads", [](int threads) { thread_model = {threads}; });
  module.def("modelled_times", [] { return nb::make_tuple(thread_model.work, thread_model.hidden); });
  module.def("use_precision", use_precision);
  module.def("take_precision_counts", [] {
    const PrecisionCounts taken = std::exchange(counts, {});
    return nb::make_tuple(taken.narrow, taken.guarded, taken.int8);
  });
  module.def("run_at_peak", [] { return run_at_peak(torch_context()); });
  module.def("release_workspace", [] { workspace.release(); });
  module.def("page_out", [](std::uintptr_t address, std::size_t bytes) {
    page_out(reinterpret_cast<void*>(address), bytes);  // NOLINT(performance-no-int-to-ptr)
  });
  module.def("advise_huge_pages", [](std::uintptr_t address, std::size_t bytes) {
    advise_huge_pages(reinterpret_cast<void*>(address), bytes);  // NOLINT(performance-no-int-to-ptr)
  });
}

void define_jit(nb::module_& module) {
  using tile::Role;
  using tile::Schedule;
  nb::enum_<Role>(module, "Role")
      .value("input", Role::in)
      .value("out", Role::out)
      .value("in_out", Role::in_out)
      .value("position", Role::position)
      .value("per_column", Role::per_column)
      .value("per_row", Role::per_row)
      .value("per_row_out", Role::per_row_out)
      .value("column_sum", Role::column_sum)
      .value("table", Role::table)
      .value("scratch", Role::scratch);
  nb::enum_<Schedule>(module, "Schedule")
      .value("map", Schedule::map)
      .value("rows", Schedule::rows)
      .value("gemm", Schedule::gemm)
      .value("attention", Schedule::attention)
      .value("grid", Schedule::grid);
  const nb::exception<tile::TilesTooLarge> too_large(module, "TilesTooLarge", PyExc_RuntimeError);
  nb::class_<BoundKernel>(module, "BoundKernel").def(nb::init<>());
  const auto launch = [](const KernelModule& self, const std::vector<Tensor>& tensors,
                         const std::vector<double>& values,
                         const ops::Optional& seed) { run(torch_context(), self.bind(values), tensors, seed); };
  nb::class_<KernelModule>(module, "KernelModule")
      .def(nb::init<const std::string&, std::string, std::size_t>())
      .def_prop_ro("schedule", [](const KernelModule& self) { return self.kernel().schedule; })
      .def_prop_ro("roles", [](const KernelModule& self) { return self.kernel().roles; })
      .def_prop_ro("are_indices", [](const KernelModule& self) { return self.kernel().are_indices; })
      .def_prop_ro("draws", [](const KernelModule& self) { return self.kernel().draws; })
      .def_prop_ro("known", &KernelModule::known)
      .def("bind", &KernelModule::bind, nb::keep_alive<0, 1>())
      .def("run", launch, nb::arg(), nb::arg(), nb::arg().none(), nb::call_guard<nb::gil_scoped_release>());

  const auto launch_triton = [](const TritonModule& self, int x, int y, int z, const nb::bytes& words) {
    const triton::Launch grid{{x, y, z}, static_cast<const std::uint64_t*>(words.data())};
    const nb::gil_scoped_release unlocked;
    self.run(torch_context(), grid);
  };
  nb::class_<TritonModule>(module, "TritonModule")
      .def(nb::init<const std::string&, const std::string&>())
      .def("run", launch_triton);
}

void define_types(nb::module_& module) {
  using ops::Optional;
  nb::enum_<ops::Activation>(module, "Activation")
      .value("gelu", ops::Activation::gelu)
      .value("gelu_tanh", ops::Activation::gelu_tanh)
      .value("silu", ops::Activation::silu);
  nb::enum_<ops::Reduction>(module, "Reduction")
      .value("none", ops::Reduction::none)
      .value("mean", ops::Reduction::mean)
      .value("sum", ops::Reduction::sum);
  define_struct<ops::Activated, ops::Activation, Tensor, Optional>(module, "Activated");
  define_struct<ops::Dropout, double, Optional, Optional>(module, "Dropout");
  define_struct<ops::Projection, Tensor, Optional, Tensor>(module, "Projection");
  define_struct<ops::LinearGradients, Optional, Optional, Optional>(module, "LinearGradients");
  define_struct<ops::Lora, Optional, Tensor, Tensor, Tensor>(module, "Lora");
  define_struct<ops::LoraGradients, Optional, Optional, Tensor, Tensor>(module, "LoraGradients");
  define_struct<ops::Norm, Tensor, Dims, Optional, Optional, float, bool, Tensor, Tensor>(module, "Norm");
  define_struct<ops::NormGradients, Optional, Optional, Optional, Optional>(module, "NormGradients");
  define_struct<ops::CrossEntropy, Tensor, Tensor, Optional, Index, float, ops::Reduction>(module, "CrossEntropy");
  define_struct<ops::LinearCrossEntropy, ops::CrossEntropy, Tensor, Optional, float>(module, "LinearCrossEntropy");
  define_struct<ops::DeltaRule, Tensor, Tensor, Tensor, Tensor, Optional, Tensor>(module, "DeltaRule");
  define_struct<ops::DeltaRuleGradients, Tensor, Tensor, Tensor, Tensor>(module, "DeltaRuleGradients");
  define_struct<ops::Attention, Tensor, Tensor, Tensor, Optional, float, bool, bool, ops::Dropout, BoundKernel>(
      module, "Attention");
  define_struct<ops::AttentionGradients, Tensor, Tensor, Tensor, Optional>(module, "AttentionGradients");
  define_struct<ops::AdamWOptions, double, double, double, double, double, bool>(module, "AdamWOptions");
}

void define_operators(nb::module_& module) {
  define(module, "copy", ops::copy);
  define(module, "add", ops::add);
  define(module, "mul", ops::mul);
  define(module, "sum", ops::sum);
  define(module, "activate", ops::activate);
  define(module, "activate_backward", ops::activate_backward);
  define(module, "dropout", ops::dropout);
  define(module, "matmul", ops::matmul);
  define(module, "linear", ops::linear);
  define(module, "projections", ops::projections);
  define(module, "rounded_input_bytes", ops::rounded_input_bytes);
  define(module, "round_input", ops::round_input);
  define(module, "linear_backward", ops::linear_backward);
  define(module, "linear_activate", ops::linear_activate);
  define(module, "activated_linear_backward", ops::activated_linear_backward);
  define(module, "quantize", ops::quantize);
  define(module, "dequantize", ops::dequantize);
  define(module, "frozen_linear", ops::frozen_linear);
  define(module, "frozen_linear_backward", ops::frozen_linear_backward);
  define(module, "lora_linear", ops::lora_linear);
  define(module, "lora_linear_backward", ops::lora_linear_backward);
  define(module, "linear_cross_entropy", ops::linear_cross_entropy);
  define(module, "linear_cross_entropy_backward", ops::linear_cross_entropy_backward);
  define(module, "linear_cross_entropy_with_gradients", ops::linear_cross_entropy_with_gradients);
  define(module, "rotary", ops::rotary);
  define(module, "embedding", ops::embedding);
  define(module, "embedding_backward", ops::embedding_backward);
  define(module, "gather_rows", ops::gather_rows);
  define(module, "find_nonzero_rows", ops::find_nonzero_rows);
  define(module, "depthwise_conv", ops::depthwise_conv);
  define(module, "depthwise_conv_backward", ops::depthwise_conv_backward);
  define(module, "delta_rule", ops::delta_rule);
  define(module, "delta_rule_backward", ops::delta_rule_backward);
  define(module, "norm", ops::norm);
  define(module, "add_norm", ops::add_norm);
  define(module, "norm_backward", ops::norm_backward);
  define(module, "softmax", ops::softmax);
  define(module, "softmax_backward", ops::softmax_backward);
  define(module, "cross_entropy", ops::cross_entropy);
  define(module, "cross_entropy_backward", ops::cross_entropy_backward);
  define(module, "attention", ops::attention);
  define(module, "attention_backward", ops::attention_backward);
  define(module, "adamw", adamw);
}

}  // namespace
}  // namespace imbrex::binding

NB_MODULE(_native, module) {     // NOLINT(performance-unnecessary-value-param)
  nb::set_leak_warnings(false);  // kernels and tensor types are kept to the end of the process on purpose
  imbrex::binding::define_runtime(module);
  imbrex::binding::define_jit(module);
  imbrex::binding::define_types(module);
  imbrex::binding::define_operators(module);
}
