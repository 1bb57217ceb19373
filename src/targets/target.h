// The table of compiled kernels that a target's module hands to the operators.
#pragma once

#include "imbrex/compiled.h"
#include "imbrex/kernels/catalogue.h"
#include "imbrex/runtime.h"
#include "imbrex/tile/context.h"
#include "imbrex/tile/work.h"
#include "jit/triton/dot_unit.h"
#include "runtime/model.h"

namespace imbrex {

namespace tile {
struct FewRowsWork;
struct FormulaWork;
}  // namespace tile

template <class Body, class Work>
struct Launch {
  Foreign<void(const Context&, const Body&, const Work&)> run = {};
};

template <class... Each>
struct Launches : Each... {};

// What a target may have beside its schedules.
struct Services {
  // A CPU's.
  Foreign<double(const Context&)> run_at_peak = {};
  const tile::cpu::Drivers& (*drivers)() = nullptr;

  // A device's.
  Foreign<int(const Context&)> architecture = {};
  Foreign<void(const Context&, const tile::IndexWork&)> check_indices = {};
  Foreign<void(const Context&, const tile::LinkWork&)> link_rows = {};
  Foreign<bool(const Context&)> has_fp8 = {};

  // A cycle model's. A simulator shares the library's C++ runtime, so these need not be plain.
  double (*modelled_seconds)() = nullptr;
  void (*set_model)(const ModelSettings&) = nullptr;
  std::vector<std::string> (*assumed_costs)() = nullptr;

  // A CPU's: the room for a tile::PackedOperand, or zero if a product of these sizes would not be in int8.
  Foreign<Index(const Context&, const tile::Shape& result, Index size_k, bool of_a)> packed_bytes = {};
  Foreign<void(const Context&, const tile::GemmWork&)> pack_ahead = {};

  // A target has these if TargetTraits::has_cpu_kernels is set.
  Foreign<void(const Context&, const float* weights, const tile::QuantizedMatrix&)> quantize = {};
  Foreign<void(const Context&, const tile::DequantizeWork&)> dequantize = {};
  Foreign<void(const Context&, const tile::NestedScalesWork&)> decode_nested_scales = {};
  Foreign<bool(const Context&, const tile::FewRowsWork&)> multiply_few_rows = {};  // It says if the work suited it.
  Foreign<void(const Context&, const tile::SharedInputWork&)> share_input = {};
  Foreign<void(const Context&, const tile::ThinWork&)> thin_products = {};
  Foreign<void(const Context&, const tile::DeltaRuleWork&)> delta_rule = {};
  Foreign<void(const Context&, const tile::DeltaRuleWork&)> delta_rule_backward = {};
  Foreign<void(const Context&, const tile::FormulaWork&)> evaluate_formula = {};
  Foreign<const triton::DotUnit*(triton::FactorType, triton::DotShape)> choose_dot_unit = {};

  TargetTraits traits = {};
};

// Adds the traits of the CUDA target and its simulators.
constexpr Services with_gpu_traits(Services services, Index largest_head) {
  services.traits.has_device_memory = services.traits.converts_all_operands = true;
  services.traits.largest_head = largest_head;
  return services;
}

template <class Maps, class Rows, class Epilogues, class Attention, class Updates>
class KernelTable;

template <class... Maps, class... Rows, class... Epilogues, class Attention, class... Updates>
class KernelTable<List<Maps...>, List<Rows...>, List<Epilogues...>, Attention, List<Updates...>> : public Services {
 public:
  template <class Schedules>
  constexpr KernelTable(Schedules /*schedules*/, Services services)
      : Services(services),
        launches_{{Schedules::template map<Maps>}...,
                  {Schedules::template rows<Rows>}...,
                  {Schedules::template gemm<Epilogues>}...,
                  {Schedules::template attention<Attention>},
                  {Schedules::template attention_backward<Attention>},
                  Launch<Updates, tile::MapListWork>{}...} {}

  // Makes an empty table, which `set` fills in parts.
  explicit KernelTable(Services services) : Services(services) {}

  template <class Body, class Work>
  void set(void (*launch)(const Context&, const Body&, const Work&)) {
    static_cast<Launch<Body, Work>&>(launches_).run = launch;
  }

  // A target may run many `map`s in one launch, or in one parallel region.
  bool has_map_lists() const { return (static_cast<bool>(find<Updates, tile::MapListWork>().run) && ...); }

  template <class Body, class Work>
  void launch(const Context& context, const Body& body, const Work& work) const {
    find<Body, Work>().run(context, body, work);
  }

 private:
  template <class Body, class Work>
  const Launch<Body, Work>& find() const {
    return launches_;
  }

  Launches<Launch<Maps, tile::Work>..., Launch<Rows, tile::Work>..., Launch<Epilogues, tile::GemmWork>...,
           Launch<Attention, tile::AttentionWork>, Launch<Attention, tile::AttentionBackwardWork>,
           Launch<Updates, tile::MapListWork>...>
      launches_;
};

using Target = KernelTable<kernels::MapBodies<float>, kernels::RowsBodies<float>, kernels::Epilogues<float>,
                           kernels::Attention<float>, kernels::Updates<float>>;

// It is loaded at the first call.
const Target& target_of(const Context& context);

inline bool has_device_memory(const Context& context) { return target_of(context).traits.has_device_memory; }

}  // namespace imbrex

// A module's only visible symbol, so that code for one instruction set can never stand in for another's.
extern "C" __attribute__((visibility("default"))) const imbrex::Target* imbrex_target();
