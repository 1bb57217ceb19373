// The table of compiled kernels that a target's module hands to the operators.
#pragma once

#include <tuple>

#include "imbrex/kernels/catalogue.h"
#include "imbrex/tile/context.h"
#include "imbrex/tile/work.h"

namespace imbrex {

template <class Body, class Work>
using Launch = void (*)(const Context&, const Body&, const Work&);

template <class Maps, class Rows, class Epilogues, class Attention>
class KernelTable;

template <class... Maps, class... Rows, class... Epilogues, class Attention>
class KernelTable<List<Maps...>, List<Rows...>, List<Epilogues...>, Attention> {
 public:
  template <class Schedules>
  explicit constexpr KernelTable(Schedules /*schedules*/)
      : run_at_peak(Schedules::run_at_peak),
        launches_(Schedules::template map<Maps>..., Schedules::template rows<Rows>...,
                  Schedules::template gemm<Epilogues>..., Schedules::template attention<Attention>,
                  Schedules::template attention_backward<Attention>) {}

  template <class Body, class Work>
  void launch(const Context& context, const Body& body, const Work& work) const {
    std::get<Launch<Body, Work>>(launches_)(context, body, work);
  }

  double (*run_at_peak)(const Context&);

 private:
  std::tuple<Launch<Maps, tile::Work>..., Launch<Rows, tile::Work>..., Launch<Epilogues, tile::GemmWork>...,
             Launch<Attention, tile::AttentionWork>, Launch<Attention, tile::AttentionBackwardWork>>
      launches_;
};

using Target = KernelTable<kernels::MapBodies<float>, kernels::RowsBodies<float>, kernels::Epilogues<float>,
                           kernels::Attention<float>>;

// The target in use, loaded at the first call.
const Target& current_target();

}  // namespace imbrex

// A module's only visible symbol, so that code for one instruction set can never stand in for another's.
extern "C" __attribute__((visibility("default"))) const imbrex::Target* imbrex_target();
