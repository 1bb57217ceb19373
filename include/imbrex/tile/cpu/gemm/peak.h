// The arithmetic units' ceiling: the micro-kernels' instructions, on registers alone.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernels.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

struct FloatAtom {
  static void accumulate(isa::Floats& sum, isa::Floats a, isa::Floats b) { isa::accumulate(sum, a, b); }
};

constexpr Index spin_chains = Index{micro_rows} * micro_vectors, spin_rounds = (Index{1} << 25) / spin_chains;

template <class Atom, class Lanes>
[[gnu::noinline]] IMBREX_FLATTEN void spin_alone() {
  volatile Lanes unknown = {};  // so that the compiler can work nothing out
  Lanes sums[spin_chains];
  unrolled<spin_chains>([&](auto i) { sums[i] = unknown + unknown; });
  for (Index round = 0; round < spin_rounds; ++round) {
    const Lanes factor = unknown;
    unrolled<spin_chains>([&](auto i) { Atom::accumulate(sums[i], factor, factor); });
  }
  unrolled<spin_chains>([&](auto i) { unknown = sums[i] + unknown; });
}

// Returns how many multiply-adds of lanes it did.
template <class Atom, class Lanes>
double spin(const Context& context) {
  const int threads = context.threads.count;
  for_each_task(context, threads, threads, [](Index /*task*/, int /*worker*/) { spin_alone<Atom, Lanes>(); });
  return static_cast<double>(spin_chains * spin_rounds * width) * threads;
}

// `steps` is how many products a lane adds at once.
template <class... Atoms>
double spin_first_that_pays([[maybe_unused]] const Context& context, List<Atoms...> /*units*/, int steps) {
  double done = 0;  // NOLINT(misc-const-correctness): some targets have no units
  static_cast<void>(((Atoms::is_supported() && Atoms::pays() && (done = spin<Atoms, isa::Bits>(context)) > 0) || ...));
  return steps * done;
}

#ifdef IMBREX_AMX
inline double spin_tiles(const Context& context) {
  using Atom = AmxInt8;
  constexpr Index rounds = Index{1} << 18;
  const int threads = context.threads.count;
  for_each_task(context, threads, threads, [](Index /*task*/, int /*worker*/) {
    isa::configure_tiles();
    for (Index round = 0; round < rounds; ++round)
      unrolled<4>([](auto i) { Atom::accumulate<decltype(i)::value / 2, decltype(i)::value % 2>(); });
    isa::restore_tiles();
  });
  return static_cast<double>(rounds * Atom::rows * Atom::columns * Atom::k_words * Int8Words::steps) * threads;
}
#endif

inline double spin_int8(const Context& context) {
#if defined(IMBREX_AMX)
  if (AmxInt8::is_supported()) return spin_tiles(context);
#elif defined(IMBREX_NEON)
  if (Smmla::is_supported()) return 8 * spin<Smmla, isa::Bits>(context);
  if (Sdot::is_supported()) return 4 * spin<Sdot, isa::Bits>(context);
#endif
  return spin_first_that_pays(context, isa::Int8Atoms{}, 4);
}

inline double run_at_peak(const Context& context) {
  if (context.precision == Precision::int8) return 2 * spin_int8(context);
  if (context.precision == Precision::high) return 2 * spin_first_that_pays(context, isa::Int16Atoms{}, 2);
  return 2 * spin<FloatAtom, isa::Floats>(context);
}

}  // namespace imbrex::tile::cpu
