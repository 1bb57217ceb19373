// The arithmetic units' ceiling: the micro-kernels' instructions, on registers alone.
#pragma once

#include "imbrex/tile/cpu/micro_kernel.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

struct FloatUnit {
  static void accumulate(isa::Floats& sum, isa::Floats a, isa::Floats b) { isa::accumulate(sum, a, b); }
};

constexpr Index spin_chains = Index{micro_rows} * micro_vectors, spin_rounds = (Index{1} << 25) / spin_chains;

template <class Unit, class Lanes>
[[gnu::noinline]] IMBREX_FLATTEN void spin_alone() {
  volatile Lanes unknown = {};  // so that the compiler can work nothing out
  Lanes sums[spin_chains];
  unrolled<spin_chains>([&](auto i) { sums[i] = unknown + unknown; });
  for (Index round = 0; round < spin_rounds; ++round) {
    const Lanes factor = unknown;
    unrolled<spin_chains>([&](auto i) { Unit::accumulate(sums[i], factor, factor); });
  }
  unrolled<spin_chains>([&](auto i) { unknown = sums[i] + unknown; });
}

// Returns how many multiply-adds of lanes it did.
template <class Unit, class Lanes>
double spin(const Context& context) {
  const int threads = context.threads.count;
  for_each_task(context, threads, threads, [](Index /*task*/, int /*worker*/) { spin_alone<Unit, Lanes>(); });
  return static_cast<double>(spin_chains * spin_rounds * width) * threads;
}

// `steps` is how many products a lane adds at once.
template <class... Units>
double spin_first_that_pays([[maybe_unused]] const Context& context, List<Units...> /*units*/, int steps) {
  double done = 0;  // NOLINT(misc-const-correctness): some targets have no units
  static_cast<void>(((Units::is_supported() && Units::pays() && (done = spin<Units, isa::Bits>(context)) > 0) || ...));
  return steps * done;
}

inline double run_at_peak(const Context& context) {
  if (context.precision == Precision::int8) return 2 * spin_first_that_pays(context, isa::Int8Units{}, 4);
  if (context.precision == Precision::high) return 2 * spin_first_that_pays(context, isa::Int16Units{}, 2);
  return 2 * spin<FloatUnit, isa::Floats>(context);
}

}  // namespace imbrex::tile::cpu
