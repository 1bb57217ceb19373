// The one entry to the compute cores, and the numbers by which both sides know the kernels.
#pragma once

#include "imbrex/kernels/catalogue.h"
#include "imbrex/tile/sunway/jobs.h"

// The compiler gives a compute core's symbols this prefix, and in C++ the spawn macro does not add it.
extern "C" void slave_imbrex_run(void* job);

namespace imbrex::sunway {

using Maps = kernels::MapBodies<float>;
using Rows = kernels::RowsBodies<float>;
using Epilogues = kernels::Epilogues<float>;
using Attention = kernels::Attention<float>;

// The epilogues are numbered after these, since most are `map` bodies too.
using Bodies = Joined<Joined<Maps, Rows>, List<Attention, tile::sunway::PartialSums>>;

template <class Body, class... All>
constexpr int place_in(List<All...> /*all*/) {
  constexpr bool matches[] = {std::is_same_v<Body, All>...};
  int place = 0;
  while (!matches[place]) ++place;
  return place;
}

}  // namespace imbrex::sunway
