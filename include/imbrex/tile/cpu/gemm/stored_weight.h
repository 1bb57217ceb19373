// Reads the weight of a product as it lies in memory, in floats or in quantised blocks.
#pragma once

#include <optional>

#include "imbrex/tile/cpu/gemm/checksum.h"
#include "imbrex/tile/cpu/gemm/float_parts.h"
#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/gemm/pack_quantized.h"
#include "imbrex/tile/weight_cache.h"

namespace imbrex::tile::cpu {

// A row is a run of adjacent elements. In a linear layer's forward product the rows are B's lines, and in its backward
// product they are the steps of K.
class StoredWeight {
 public:
  static constexpr Index spare_floats = 2 * QuantizedMatrix::block_size;  // `read` needs these beyond its result.

  static bool can_read(const GemmWork& work) {
    return work.quantized_b != nullptr || work.b.column_stride() == 1 || work.b.row_stride() == 1;
  }

  explicit StoredWeight(const GemmWork& work)
      : StoredWeight(work.b.any_matrix(work.result.shape, 0), work.size_k, work.result.shape.columns(),
                     work.quantized_b,
                     work.quantized_b != nullptr ? work.transposes_quantized_b : work.b.column_stride() != 1) {}

  // `b` is K by the lines, and is absent if the weight is quantised.
  StoredWeight(AnyMatrix b, Index size_k, Index lines, const QuantizedMatrix* quantized, bool rows_are_lines)
      : quantized_(quantized),
        rows_are_lines_(rows_are_lines),
        size_k_(size_k),
        lines_(lines),
        matrix_(rows_are_lines ? b.transposed() : b) {}

  bool is_quantized() const { return quantized_ != nullptr; }
  bool rows_are_lines() const { return rows_are_lines_; }
  Index size_k() const { return size_k_; }
  Index lines() const { return lines_; }
  Index rows() const { return rows_are_lines_ ? lines_ : size_k_; }
  Index columns() const { return rows_are_lines_ ? size_k_ : lines_; }

  // A quantised weight's operand has the right orientation, and no data.
  Operand operand(const float* centre) const {
    const AnyMatrix by_rows = is_quantized() ? AnyMatrix{nullptr, columns(), 1} : matrix_;
    return {rows_are_lines_ ? by_rows.transposed() : by_rows, lines_, centre};
  }

  // Returns some of a row as floats, which are put into `scratch` unless they lie so already.
  const float* read(Index row, Span columns, float* scratch) const {
    if (is_quantized()) return widen_columns(*quantized_, row, columns, scratch);
    if (matrix_.is_float()) return matrix_.as<const float>().at(row, columns.first);
    stage(matrix_.from(row, columns.first), 1, columns.count, scratch, columns.count);
    return scratch;
  }

  float at(Index k, Index line) const {
    const Index row = rows_are_lines_ ? line : k, column = rows_are_lines_ ? k : line;
    if (!is_quantized() && matrix_.is_float()) return *matrix_.as<const float>().at(row, column);
    alignas(64) float scratch[spare_floats];
    return *read(row, {column, 1}, scratch);
  }

  // Copies some lines of each of the steps to a row of `to`, at the same columns.
  void gather_steps(Indices steps, Span lines, Matrix<float> to) const {
    if (rows_are_lines_) {
      constexpr Index lines_ahead = 6;  // The elements are far apart, and usually in no cache yet.
      for (Index line = lines.first; line < lines.end(); ++line) {
        if (!is_quantized() && line + lines_ahead < lines_) {
          for (const Index k : steps) prefetch(static_cast<const char*>(matrix_.from(line + lines_ahead, k).data));
        }
        for (Index number = 0; number < steps.count; ++number) *to.at(number, line) = at(steps.first[number], line);
      }
      return;
    }
    for (Index number = 0; number < steps.count; ++number)
      read_pieces(steps.first[number], lines, [&](Span piece, const float* values) {
        std::copy_n(values, piece.count, to.at(number, piece.first));
      });
  }

  // Calls visit(some of the columns, their values) until all are visited.
  template <class Visit>
  void read_pieces(Index row, Span columns, Visit visit) const {
    constexpr Index longest = 8 * line_floats;
    alignas(64) float scratch[longest + spare_floats];
    for (Index first = columns.first; first < columns.end(); first += longest) {
      const Span piece{first, std::min(longest, columns.end() - first)};
      visit(piece, read(row, piece, scratch));
    }
  }

  // Returns its memory, unless that has gaps.
  std::optional<CheckedBytes> bytes() const {
    if (is_quantized()) {
      const QuantizedMatrix& matrix = *quantized_;
      const Index scale_bytes = matrix.table != nullptr ? matrix.scale_count() * matrix.table->scale_bytes() : 0;
      return CheckedBytes(matrix.data, matrix.bytes_of(matrix.rows * matrix.blocks), matrix.scales, scale_bytes);
    }
    if (matrix_.row_stride != columns()) return std::nullopt;
    return CheckedBytes(matrix_.data, rows() * columns() * matrix_.element_bytes());
  }

  // A format has one form for large products, and one `for_few_rows`.
  WeightKey key(NumberFormat packed_as, bool for_few_rows = false) const {
    const int source = !is_quantized()                ? static_cast<int>(matrix_.format)
                       : quantized_->table != nullptr ? 16 + quantized_->table->number
                                                      : quantized_->bits;
    const int form =
        (source * 16 + static_cast<int>(packed_as) + (for_few_rows ? 8 : 0)) * 2 + static_cast<int>(rows_are_lines_);
    return {is_quantized() ? quantized_->data : matrix_.data, rows(), columns(), form};
  }

 private:
  const QuantizedMatrix* quantized_;
  bool rows_are_lines_;
  Index size_k_, lines_;
  AnyMatrix matrix_;  // It is row-major.
};

}  // namespace imbrex::tile::cpu
