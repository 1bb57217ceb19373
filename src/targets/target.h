// The table of compiled kernels that a target's module hands to the operators.
#pragma once

#include <tuple>

#include "imbrex/compiled.h"
#include "imbrex/kernels/catalogue.h"
#include "imbrex/runtime.h"
#include "imbrex/tile/context.h"
#include "imbrex/tile/work.h"
#include "runtime/model.h"

namespace imbrex {

namespace tile {
struct FewRowsWork;
struct FormulaWork;
}  // namespace tile

namespace triton {
enum class FactorType : std::uint8_t;
struct DotShape;
struct DotUnit;
}  // namespace triton

template <class Body, class Work>
using Launch = void (*)(const Context&, const Body&, const Work&);

// What a target may have beside its schedules.
struct Services {
  // A CPU's.
  double (*run_at_peak)(const Context&) = nullptr;
  const tile::cpu::Drivers& (*drivers)() = nullptr;

  // A device's.
  int (*architecture)(const Context&) = nullptr;
  void (*check_indices)(const Context&, const tile::IndexWork&) = nullptr;
  void (*link_rows)(const Context&, const tile::LinkWork&) = nullptr;
  bool (*has_fp8)(const Context&) = nullptr;

  // A cycle model's.
  double (*modelled_seconds)() = nullptr;
  void (*set_model)(const ModelSettings&) = nullptr;
  std::vector<std::string> (*assumed_costs)() = nullptr;

  // A CPU's: the room for a tile::PackedOperand, or zero if a product of these sizes would not be in int8.
  Index (*packed_bytes)(const Context&, const tile::Shape& result, Index size_k, bool of_a) = nullptr;
  void (*pack_ahead)(const Context&, const tile::GemmWork&) = nullptr;

  // A target has these if TargetTraits::has_cpu_kernels is set.
  void (*quantize)(const Context&, const float* weights, const tile::QuantizedMatrix&) = nullptr;
  void (*dequantize)(const Context&, const tile::DequantizeWork&) = nullptr;
  void (*decode_nested_scales)(const Context&, const tile::NestedScalesWork&) = nullptr;
  bool (*multiply_few_rows)(const Context&, const tile::FewRowsWork&) = nullptr;  // says whether the work suited it
  void (*share_input)(const Context&, const tile::SharedInputWork&) = nullptr;
  void (*thin_products)(const Context&, const tile::ThinWork&) = nullptr;
  void (*delta_rule)(const Context&, const tile::DeltaRuleWork&) = nullptr;
  void (*delta_rule_backward)(const Context&, const tile::DeltaRuleWork&) = nullptr;
  void (*evaluate_formula)(const Context&, const tile::FormulaWork&) = nullptr;
  const triton::DotUnit& (*choose_dot_unit)(triton::FactorType, triton::DotShape) = nullptr;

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
        launches_(Schedules::template map<Maps>..., Schedules::template rows<Rows>...,
                  Schedules::template gemm<Epilogues>..., Schedules::template attention<Attention>,
                  Schedules::template attention_backward<Attention>, no_map_list<Updates>...) {}

  // Makes an empty table, which `set` fills in parts.
  explicit KernelTable(Services services) : Services(services) {}

  template <class Body, class Work>
  void set(Launch<Body, Work> launch) {
    std::get<Launch<Body, Work>>(launches_) = launch;
  }

  // A target may run many `map`s in one launch, or in one parallel region.
  bool has_map_lists() const { return ((std::get<Launch<Updates, tile::MapListWork>>(launches_) != nullptr) && ...); }

  template <class Body, class Work>
  void launch(const Context& context, const Body& body, const Work& work) const {
    std::get<Launch<Body, Work>>(launches_)(context, body, work);
  }

 private:
  template <class Body>
  static constexpr Launch<Body, tile::MapListWork> no_map_list = nullptr;

  std::tuple<Launch<Maps, tile::Work>..., Launch<Rows, tile::Work>..., Launch<Epilogues, tile::GemmWork>...,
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
