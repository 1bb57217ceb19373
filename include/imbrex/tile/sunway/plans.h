// Cuts work to fit LDM and to fill the cores. Whatever fixes the order of a sum depends on the shape alone.
#pragma once

#include <numeric>
#include <stdexcept>

#include "imbrex/tile/sunway/jobs.h"

namespace imbrex::tile::sunway {

// Returns as many whole rows as fit, and if possible so many that they fill whole lines.
inline Index rows_in(Index floats, Index columns) {
  const Index rows = std::max<Index>(1, floats / columns), unit = line_floats / std::gcd(columns, line_floats);
  return rows < unit ? rows : rows / unit * unit;
}

inline MapPlan plan_map(const Work& work) {
  constexpr Index smallest = 256, largest = 2048;  // DMA is at its fastest from 8 KiB
  const Shape& shape = work.shape;
  const Index floats = std::clamp(round_up(shape.elements() / chip_cores, line_floats), smallest, largest);
  if (shape.columns() > floats)
    return {work, 1, floats, shape.rows(), ceil_div(shape.columns() + line_floats - 1, floats)};
  const Index rows = rows_in(floats, shape.columns());
  return {work, rows, shape.columns(), ceil_div(shape.rows(), rows), 1};
}

inline RowsPlan plan_rows(const Work& work, const Roles& roles) {
  constexpr Index most_rows = 128, largest = 8192;
  constexpr Index spare = Index{2} * max_operands * (2 * most_rows + 2 * line_floats) + 4 * RowsPlan::window_floats;
  const Shape& shape = work.shape;
  const Index sums = roles.how_many(Role::column_sum);
  const Index single_rows = (sums + roles.how_many(Role::per_column)) * shape.columns();
  const Index room = (ldm_floats - spare - single_rows) / (2 * (roles.how_many(Role::in) + roles.how_many(Role::out)));
  const Index share = ceil_div(shape.rows(), ceil_div(chip_cores, shape.batch()));
  const Index wanted = std::min(sums > 0 ? std::max<Index>(share, 8) : share, most_rows) * shape.columns();
  const Index tile_rows = rows_in(std::min({room, largest, wanted}), shape.columns());
  const Index tiles_per_run = sums > 0 ? ceil_div(std::max<Index>(share, 8), tile_rows) : 1;
  return {work, shape.columns() <= room, tile_rows, tiles_per_run, ceil_div(shape.rows(), tile_rows * tiles_per_run)};
}

inline GemmPlan plan_gemm(const GemmWork& work, int groups) {
  constexpr Index widest = 4 * micro_columns;
  const Shape& shape = work.result.shape;
  const Index rows = shape.rows(), columns = shape.columns();
  const bool is_small =
      rows * columns <= (shape.batch() >= group_cores / 2 ? 4 * widest * widest : micro_columns * micro_columns);
  GemmPlan plan{work, is_small ? 1 : mesh_side, micro_rows, 0, 0, 0};
  plan.across = ceil_div(columns, plan.side * widest);
  plan.tile_columns = round_up(ceil_div(columns, plan.side * plan.across), micro_columns);

  const auto cut_into = [&](Index down) {
    plan.tile_rows = round_up(ceil_div(rows, plan.side * down), micro_rows);
    plan.down = ceil_div(rows, plan.side * plan.tile_rows);
    return plan;
  };
  while (plan.floats() <= ldm_floats) plan.tile_rows += micro_rows;
  const Index fewest = ceil_div(rows, plan.side * (plan.tile_rows - micro_rows));
  // Lower blocks can keep more groups busy, but each fetches B again, which costs about as much as this many rows.
  constexpr Index fetch_rows = 8;
  const Index cores = Index{groups} * group_cores;
  const auto duration = [&](const GemmPlan& one) {
    return ceil_div(one.tasks(), cores) * (one.tile_rows + fetch_rows);
  };
  GemmPlan best = cut_into(fewest);
  for (Index down = fewest + 1; down <= fewest + groups; ++down) {
    if (duration(cut_into(down)) < duration(best)) best = plan;
  }
  return best;
}

constexpr Index largest_head = 256;  // that is sure to fit LDM

// Each streamed row is used once for each lane, and the chip needs 45 FLOP for a byte.
inline AttentionPlan plan_attention(const AttentionBackwardWork& work, Pass pass, float* out_dot_douts, bool modifies) {
  constexpr Index most_lanes = 4 * micro_columns, most_rows = 32;
  AttentionPlan plan{work, pass, most_lanes, most_rows, out_dot_douts, modifies};
  while (plan.lanes > micro_columns && (plan.floats() > ldm_floats || plan.tasks() < chip_cores))
    plan.lanes -= micro_columns;
  plan.lanes =
      round_up(ceil_div(std::max<Index>(1, plan.held_length()), std::max<Index>(1, plan.blocks())), micro_columns);
  while (plan.rows > width && plan.floats() > ldm_floats) plan.rows /= 2;
  if (plan.floats() > ldm_floats)
    throw std::runtime_error("on Sunway, imbrex's attention takes heads of at most 256 elements");
  return plan;
}

}  // namespace imbrex::tile::sunway
