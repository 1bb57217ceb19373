// What the management core tells the compute cores. The two are compiled apart, so a job is plain bytes.
#pragma once

#include <algorithm>
#include <type_traits>

#include "imbrex/tile/operands.h"
#include "imbrex/tile/sunway/chip.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::sunway {

struct Roles {
  int count;
  Role of[max_operands];
  bool is_index[max_operands];

  Index how_many(Role role) const { return std::count(of, of + count, role); }
};

template <class... Tags>
constexpr Roles roles_of(List<Tags...> /*operands*/) {
  return {sizeof...(Tags), {Tags::role...}, {std::is_same_v<typename Tags::Element, Index>...}};
}

struct MapPlan {
  Work work;
  Index tile_rows, tile_columns, down, across;

  Index tasks() const { return work.shape.batch() * down * across; }
};

// A ColumnSum's view has become one row of partial sums for each run of tiles.
struct RowsPlan {
  static constexpr Index window_floats = 2048;  // of a row that is not resident

  Work work;
  bool is_resident;  // whether whole rows fit LDM
  Index tile_rows, tiles_per_run, runs_per_matrix;

  Index tasks() const { return work.shape.batch() * runs_per_matrix; }
};

struct PartialSumsPlan {
  const float* partials;  // by sum, term and column
  Index sums, terms;
  Shape shape;
  View totals;

  Index tasks() const { return sums * ceil_div(shape.columns(), line_floats); }
};

// A team of `side` by `side` cores computes one block of C at a time, and each core a tile of it.
struct GemmPlan {
  static constexpr Index piece_k = line_floats, band_rows = 4, most_staged = max_epilogue_operands;

  GemmWork work;
  int side;
  Index tile_rows, tile_columns, down, across;

  Index blocks() const { return work.result.shape.batch() * down * across; }
  Index tasks() const { return blocks() * side * side; }

  // Two of each piece as fetched and two as received, B's again for repacking, two tiles of C, and the epilogue's.
  Index floats() const {
    return (4 * tile_rows + 5 * tile_columns) * piece_k + 2 * tile_rows * tile_columns +
           2 * most_staged * (band_rows * tile_columns + line_floats) + round_up(tile_rows + tile_columns, line_floats);
  }
};

enum class Pass : std::uint8_t { forward, query_gradients, key_gradients };

// A core holds `lanes` queries or keys, and the other side streams past in tiles of `rows`. A boolean mask has
// become floats.
struct AttentionPlan {
  AttentionBackwardWork work;
  Pass pass;
  Index lanes, rows;
  float* out_dot_douts;  // by head and query, from the second pass to the third
  bool modifies;

  Index held_length() const { return pass == Pass::key_gradients ? work.scores.columns() : work.scores.rows(); }
  Index blocks() const { return ceil_div(held_length(), lanes); }
  Index tasks() const { return work.scores.batch() * blocks(); }
  Index both_sizes() const { return round_up(work.head_size, width) + round_up(work.value_size, width); }

  // What is held, the results, the streamed rows and their totals twice, two masks, scores, their gradients and
  // a modifier's slopes.
  Index floats() const {
    return (pass == Pass::forward ? 1 : 2) * both_sizes() * lanes +
           2 * round_up(rows * (both_sizes() + 3), line_floats) + (modifies ? 5 : 4) * rows * lanes;
  }
};

// A program's tile has room for whole register tiles.
struct TileLayout {
  static constexpr int stride(int columns) { return static_cast<int>(round_up(columns, micro_columns)); }
  static constexpr Index floats(int rows, int columns) { return round_up(rows, micro_rows) * stride(columns); }
};

struct GridPlan {
  GridWork work;

  Index tasks() const { return work.tiles.count(); }
};

struct Job {
  int kernel = 0;  // its place in the catalogue
  int groups = 1;
  bool double_buffers = true;
  alignas(8) char body[128] = {};
  alignas(8) char plan[std::max({sizeof(GemmPlan), sizeof(AttentionPlan), sizeof(RowsPlan), sizeof(GridPlan)})] = {};

  template <class Body>
  const Body& body_as() const {
    return *reinterpret_cast<const Body*>(body);
  }

  template <class Plan>
  const Plan& plan_as() const {
    return *reinterpret_cast<const Plan*>(plan);
  }
};

// Stands for the kernel that takes a PartialSumsPlan.
struct PartialSums {};

}  // namespace imbrex::tile::sunway
