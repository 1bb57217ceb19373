// Compiled once for each instruction set.
#include "imbrex/tile/cpu/attention/delta_rule.h"
#include "imbrex/tile/cpu/gemm/peak.h"
#include "imbrex/tile/cpu/gemm/quantized.h"
#include "imbrex/tile/cpu/gemm/thin.h"
#include "imbrex/tile/cpu/own_drivers.h"
#include "imbrex/tile/cpu/rows/formula.h"
#include "imbrex/tile/cpu/rows/map_list.h"
#include "imbrex/tile/cpu/schedules.h"
#include "jit/triton/dot_unit.h"
#include "targets/target.h"

namespace {

namespace cpu = imbrex::tile::cpu;

template <class... Updates>
imbrex::Target with_map_lists(imbrex::Target target, imbrex::List<Updates...> /*updates*/) {
  (target.set(&cpu::map_list<Updates>), ...);
  return target;
}

}  // namespace

const imbrex::Target* imbrex_target() {
  constexpr auto drivers = &cpu::own_drivers<imbrex::kernels::Attention<float>>;
  constexpr imbrex::Services services = [] {
    imbrex::Services all{cpu::run_at_peak, drivers};
    all.packed_bytes = cpu::packed_bytes;
    all.pack_ahead = cpu::pack_ahead;
    all.quantize = cpu::quantize;
    all.dequantize = cpu::dequantize;
    all.decode_nested_scales = cpu::decode_nested_scales;
    all.multiply_few_rows = cpu::multiply_few_rows;
    all.thin_products = cpu::thin_products;
    all.share_input = cpu::share_input;
    all.delta_rule = cpu::delta_rule;
    all.delta_rule_backward = cpu::delta_rule_backward;
    all.evaluate_formula = cpu::evaluate_formula;
    all.choose_dot_unit = imbrex::triton::choose_dot_unit;
    all.traits.has_cpu_kernels = true;
    return all;
  }();
  static const imbrex::Target target =
      with_map_lists({cpu::Schedules<drivers, true>{}, services}, imbrex::kernels::Updates<float>{});
  return &target;
}
