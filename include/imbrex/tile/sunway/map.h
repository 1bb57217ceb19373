// The `map` schedule on a compute core.
#pragma once

#include <utility>

#include "imbrex/tile/sunway/lanes.h"
#include "imbrex/tile/sunway/streamer.h"

namespace imbrex::tile::sunway {

// Reads through a matrix in LDM that starts at the row.
struct TileCursor {
  using Floats = sunway::Floats;
  Index column, count;

  Floats load(Matrix<float> row) const {
    return row.column_stride == 0 ? Floats(read(row.data)) : load_anywhere(row.data + column);
  }
  Bits load(Counter counter) const { return count_from(counter.first + column * counter.step, counter.step); }

  void store(Matrix<float> row, Floats x) const {
    if (row.data != nullptr) store_first(row.data + column, x, count);
  }
};

template <class Visit>
void for_each_cursor(Index begin, Index end, Visit visit) {
  for (Index column = begin; column < end; column += width) visit(TileCursor{column, std::min(width, end - column)});
}

template <class Tag>
auto row_pointer(const Work& work, const TilePlace& place, const Matrix<float>* tiles, int operand, Index row) {
  if constexpr (Tag::role == Role::position) {
    const View& view = work.operands[operand];
    const Index offset = view.offset(work.shape, place.entry) + (place.rows.first + row) * view.row_stride() +
                         place.columns.first * view.column_stride();
    return Counter{static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(view.column_stride())};
  } else {
    return tiles[operand].from(row, 0);
  }
}

template <class Body, class... Tags, std::size_t... I>
void map_rows(const Body& body, List<Tags...> tags, std::index_sequence<I...> /*numbers*/, const Work& work,
              const TilePlace& place, const Matrix<float>* tiles) {
  const auto map_row = [&](Index columns, auto... pointers) {
    for (Index column = 0; column < columns; column += width)
      map_elements(body, tags, TileCursor{column, std::min(width, columns - column)}, pointers...);
  };
  for (Index row = 0; row < place.rows.count; ++row)
    map_row(place.columns.count, row_pointer<Tags>(work, place, tiles, I, row)...);
}

// All that a schedule needs of a `map` body, so that the schedule is compiled once.
struct TileFunction {
  Roles roles;
  void (*apply)(const Job& job, const Work& work, const TilePlace& place, const Matrix<float>* tiles);
};

template <class Body>
void map_tile([[maybe_unused]] const Job& job, [[maybe_unused]] const Work& work,
              [[maybe_unused]] const TilePlace& place, [[maybe_unused]] const Matrix<float>* tiles) {
  using Operands = typename Body::Operands;
  if constexpr (Operands::size > 0)
    map_rows(job.body_as<Body>(), Operands{}, std::make_index_sequence<Operands::size>{}, work, place, tiles);
}

template <class Body>
constexpr TileFunction tile_function() {
  return {roles_of(typename Body::Operands{}), map_tile<Body>};
}

// A long row is cut where its output starts a line.
inline TilePlace place_of(const MapPlan& plan, const View& output, Index task) {
  const Shape& shape = plan.work.shape;
  const Index entry = task / plan.across / plan.down, row = task / plan.across % plan.down * plan.tile_rows;
  const Span rows{row, std::min(plan.tile_rows, shape.rows() - row)};
  if (plan.across == 1) return {entry, rows, {0, shape.columns()}};
  const float* start = output.matrix<float>(shape, entry).at(row, 0);
  const auto lead = static_cast<Index>(reinterpret_cast<std::uintptr_t>(start) / sizeof(float) % line_floats);
  const Index cut = task % plan.across * plan.tile_columns - lead, first = std::max<Index>(cut, 0);
  return {entry, rows, {first, std::min(cut + plan.tile_columns, shape.columns()) - first}};
}

inline void map(const Job& job, const TileFunction& function) {
  const auto& plan = job.plan_as<MapPlan>();
  const Share share = share_of_core(plan.tasks(), job.groups);
  if (share.count == 0) return;
  Arena arena;
  Streamer streamer(plan.work.shape, job.double_buffers);
  for (int i = 0; i < function.roles.count; ++i)
    streamer.add(arena, i, plan.work.operands[i], function.roles.of[i], plan.tile_rows * plan.tile_columns);
  streamer.run(
      share.count,
      [&](Index step) { return place_of(plan, plan.work.operands[function.roles.count - 1], share[step]); },
      [&](Index /*step*/, const TilePlace& place, const Matrix<float>* tiles) {
        function.apply(job, plan.work, place, tiles);
      });
}

}  // namespace imbrex::tile::sunway
