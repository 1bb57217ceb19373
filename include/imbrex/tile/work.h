// What each of the five schedules is asked to do. The caller has checked it, and no output is empty.
#pragma once

#include "imbrex/tile/context.h"
#include "imbrex/tile/view.h"

namespace imbrex::tile {

enum class Schedule : std::uint8_t { map, rows, gemm, attention, grid };

constexpr int max_operands = 12, max_epilogue_operands = 6;

// `map` takes any strides and formats. `rows` asks for more: a row's elements are adjacent, and only In, Out and Table
// (and PerColumn, on a device) may have another format than float32. A ColumnSum has either a row for each matrix of
// the batch or one for all of them. A Table lies outside the shape: its only stride, the last, is the distance between
// its rows.
struct Work {
  Shape shape;
  View operands[max_operands];
  const std::uint64_t* seed = nullptr;  // Only a body that draws random numbers has one.
};

// Memory in which a CPU keeps an operand as it has rounded and packed it, for later products.
struct PackedOperand {
  void* data = nullptr;    // It is aligned to 64 bytes.
  bool is_filled = false;  // It has been packed ahead of its product.
};

// Describes 4-bit codes that lie in pairs, two adjacent weights to a byte, and whose scales lie apart from them.
// A weight is its code's level times its block's scale.
struct CodeTable {
  int number;  // It tells the tables apart.
  float levels[16];
  bool has_first_code_high;  // The earlier weight of a pair has the upper half of their byte.
  bool has_power_scales;     // A scale is a byte e, for 2^(e - 127), or NaN if that is 255. Otherwise it is a float.

  // The products in int8 take a level as (its byte - 128) * byte_unit.
  std::uint8_t bytes[16];
  float byte_unit;

  Index scale_bytes() const { return has_power_scales ? 1 : 4; }
};

// Dense rows of blocks. A block is the codes of `block_size` adjacent weights. In imbrex's own format their scale
// follows them. Other formats have a `table`.
struct QuantizedMatrix {
  static constexpr Index block_size = 32, paired_block_bytes = block_size / 2;
  static constexpr Index block_bytes(int bits) { return block_size * bits / 8 + 2; }

  std::uint8_t* data;
  Index rows, blocks;  // Each row has so many blocks.
  int bits;

  // Block number n, counted through all the rows, has scale number n >> scale_shift.
  const CodeTable* table = nullptr;
  const void* scales = nullptr;
  int scale_shift = 0;

  Index bytes_of(Index count) const { return count * (table != nullptr ? paired_block_bytes : block_bytes(bits)); }
  std::uint8_t* block(Index number) const { return data + bytes_of(number); }
  Index padded_columns() const { return blocks * block_size; }
  Index scale_count() const { return ceil_div(rows * blocks, Index{1} << scale_shift); }
};

// Row i of `to` gets the first `columns` weights of the matrix's row `chosen[i]`, or of its row i if that is null.
struct DequantizeWork {
  QuantizedMatrix matrix;
  const Index* chosen;
  Index rows, columns;
  AnyMatrix to;
};

// Scales may be quantised in their turn. Scale i is then levels[codes[i]] * factors[i / group_size] + offset.
struct NestedScalesWork {
  static constexpr Index group_size = 256;

  const std::uint8_t* codes;
  const float *levels, *factors;
  float offset;
  Index count;
  float* scales;
};

// Only a CPU's own target is given these, and cpu/low_rank_work.h defines them.
struct LowRankUpdate;
struct ThinWork;

struct SharedInputWork;  // cpu/shared_input_work.h defines it.

// C = A B + bias or C, followed by an epilogue: a `map` body whose first operand is the product.
struct GemmWork {
  Work result;  // It has the epilogue's shape and operands. The first is C, which on a CPU has adjacent floats.
  Index size_k = 0;
  View a, b;
  View bias_or_c;  // This is a bias, or C itself, in the same layout. It may be absent.

  // If this is set, it gets the sums along K of A's rows, or of B's columns if `sums_b`. They are taken while the
  // operand is packed. A batch cannot have them.
  float* bias_gradient = nullptr;
  bool sums_b = false;

  // The 8-bit formats to round A and B to, if any. Not for batches. Only a target that has FP8 is asked for it, and
  // for at most one e5m2. int8 is a permission, for both or neither.
  Pair<NumberFormat> formats{};
  PackedOperand *packed_a = nullptr, *packed_b = nullptr;  // Only int8 packs ahead.
  bool is_forward = false;   // The rows of A are then tokens' activations, which int8's guard has to know.
  bool b_is_weight = false;  // A layer's weight may be worth keeping packed.

  // If this is set, B is this matrix or its transpose, and `b` is absent. The product then has no
  // batch. Only a target with TargetTraits::has_cpu_kernels is given one.
  const QuantizedMatrix* quantized_b = nullptr;
  bool transposes_quantized_b = false;

  // Only the diagonal of C and what lies below it are wanted, so a schedule may leave the rest as it was.
  bool is_lower_triangle = false;
  // If this is set, C gains it after the product and before the epilogue. A batch cannot have one.
  const LowRankUpdate* update = nullptr;
};

enum class MaskKind : std::uint8_t { none, additive, boolean };

// The real tokens of one entry of a padded batch, which attend only to each other.
struct PackedSequence {
  Index first_row;  // It counts among the packed rows.
  Span tokens;      // They count in the padded sequence, by which the mask and dropout go.
};

// The statistics are in float32. So is every other tensor but a boolean mask, unless the target converts all operands.
// A target with TargetTraits::has_cpu_kernels takes any format for all but an additive mask and its gradient.
struct AttentionWork {
  Shape scores;  // This is a batch of heads, each of queries by keys.
  Index head_size = 0, value_size = 0;
  View query, key, value, mask, out;
  MaskKind mask_kind = MaskKind::none;
  View statistics;  // Each head has two rows: every query's largest score, and its sum of weights.
  const std::uint64_t* seed = nullptr;
  Index heads = 1;  // A score modifier sees this as the batch's last axis, as the caller had it.

  // If this is set, it has an entry for each run of `heads` heads, and only `scores` and the mask keep the padded
  // shape. Only a target with TargetTraits::has_cpu_kernels is given one.
  const PackedSequence* sequences = nullptr;
};

// No two heads share memory of an output. `dmask` may be absent, and starts as zeros.
struct AttentionBackwardWork : AttentionWork {
  View dout, dquery, dkey, dvalue, dmask;
};

// How many programs there are along three axes, or which one of them this is.
struct Tiles {
  Index x = 1, y = 1, z = 1;

  IMBREX_KERNEL Index count() const { return x * y * z; }
  IMBREX_KERNEL Tiles at(Index number) const { return {number % x, number / x % y, number / x / y}; }
};

constexpr int max_arrays = 8;

struct GridOperand {
  View view;
  Shape shape;
  int rank = 0;
};

struct GridWork {
  Tiles tiles;
  GridOperand arrays[max_arrays];
  const std::uint64_t* seed = nullptr;
};

// The tensors are those of ops::DeltaRule, contiguous. The initial state and the final one's gradient may be absent.
struct DeltaRuleWork {
  Index batch = 0, length = 0, heads = 0, key_size = 0, value_size = 0;
  const float *query{}, *key{}, *value{}, *decay{}, *beta{}, *initial_state{};
  float *residual{}, *out{}, *final_state{};
  const float *dout{}, *dfinal_state{};
  float *dquery{}, *dkey{}, *ddelta{}, *dinitial_state{};
};

// The operands of one `map`, which are all contiguous and of one size.
struct FlatOperands {
  static constexpr int most = 6;

  void* data[most];
  Index elements;
};

// A `map` for each entry. An operand has the same format in all.
struct MapListWork {
  const FlatOperands* entries = nullptr;
  Index count = 0;
  Format formats[FlatOperands::most] = {};
};

// The host cannot read a device's memory, so a device does the next two jobs itself.

// Every index must be under `count` and not negative, or be `allowed`.
struct IndexWork {
  Shape shape;
  View indices;
  Index count = 0, allowed = 0;
  Index* flat = nullptr;  // If it is given, it gets them in order.
};

// Makes a list of each word's tokens, from the last to the first. -1 ends a list.
struct LinkWork {
  const Index* indices;
  Index tokens, words;
  Index skipped;  // This word's list stays empty. It is -1 if there is none.
  Index *first, *next;
};

}  // namespace imbrex::tile
