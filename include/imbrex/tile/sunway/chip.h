// The SW26010 Pro, as the schedules need to know it. This folder keeps to what GCC 7 accepts.
#pragma once

#include "imbrex/tile/base.h"

namespace imbrex::tile::sunway {

constexpr int most_groups = 6, mesh_side = 8, group_cores = mesh_side * mesh_side;
constexpr Index chip_cores = Index{most_groups} * group_cores;

constexpr Index width = 8;  // floats in a vector
constexpr int vector_registers = 32;
constexpr Index line_floats = 32;  // a write that ends inside a line of main memory is many times slower

// The schedules may use this much of a core's 256 KiB. The rest is for its stack and the runtime.
constexpr Index ldm_floats = (208 << 10) / sizeof(float);

// The register tile: 16 sums, 4 vectors of B and an element of A. It loads one operand for every two multiply-adds.
constexpr Index micro_rows = 4, micro_vectors = 4, micro_columns = micro_vectors * width;
static_assert((micro_rows + 1) * micro_vectors + 1 <= vector_registers, "the micro-kernel must fit the registers");

}  // namespace imbrex::tile::sunway
