// A mask tensor as a 16-bit bias in the order of the accumulators, so that attention reads it 16 bytes at a time. It
// is packed once for all the heads that share it.
#pragma once

#include <utility>

#include "imbrex/tile/cuda/score_rule.cuh"

namespace imbrex::tile::cuda {

// An element of the packed view is a fragment of 16 x 16 scores, of which each lane has one chunk.
template <class T, bool Transposed, class Body>
struct PackMaskKernel : KernelLimits<256> {
  View mask;
  MaskKind kind;
  Shape scores, fragments;
  Words<4>* packed;

  IMBREX_DEVICE void operator()() const {
    IMBREX_NO_UNROLL
    for (Index task = thread_in_grid(); task < fragments.elements() * warp_width; task += grid_threads()) {
      const Index number = task / warp_width, line = number / fragments.columns();
      const Index start = offsets_of<1>(fragments, &mask, {line / fragments.rows(), 0, 0}).at[0];
      Accumulator bias[2];
      IMBREX_UNROLL
      for (int i = 0; i < 8; ++i) {
        const Index row = line % fragments.rows() * 16 + row_of_sum(i % 4);
        const Index column = number % fragments.columns() * 16 + (i / 4 * 8 + column_of_sum(i % 4));
        bias[i / 4].at[i % 4] =
            mask_bias<Body>(mask, kind, scores, start, Transposed ? column : row, Transposed ? row : column);
      }
      write(packed + task, accumulator_as_a<HalfAtom<T>>(bias));
    }
  }
};

template <class T, bool Transposed, class Body>
View pack_mask(const Context& context, Temporaries& temporaries, const AttentionWork& work) {
  if (work.mask_kind == MaskKind::none) return {};
  constexpr Index largest_tile = 128;
  View mask = work.mask, packed;
  Shape fragments = work.scores;
  if (Transposed) {
    std::swap(mask.strides[row_axis], mask.strides[column_axis]);
    std::swap(fragments.sizes[row_axis], fragments.sizes[column_axis]);
  }
  Index chunks = warp_width;
  for (int axis = column_axis; axis >= 0; --axis) {
    Index& size = fragments.sizes[axis];
    if (axis >= row_axis) size = round_up(size, largest_tile) / 16;
    if (mask.strides[axis] == 0) {
      size = 1;
    } else {
      packed.strides[axis] = std::exchange(chunks, chunks * size);
    }
  }
  auto* data = temporaries.take<Words<4>>(chunks);
  using Kernel = PackMaskKernel<T, Transposed, Body>;
  launch(context, grid_for(chunks, Kernel::most_threads),
         Kernel{{}, work.mask, work.mask_kind, work.scores, fragments, data});
  packed.data = data;
  return packed;
}

// One warp's 16 rows of it.
template <class T>
class MaskRows {
 public:
  IMBREX_DEVICE MaskRows(const View& packed, const Shape& heads, Index head, Index first_row) : packed_(packed) {
    if (packed.data == nullptr) return;
    const Index offset = offsets_of<1>(heads, &packed, {head, first_row / 16, 0}).at[0];
    chunks_ = static_cast<const Words<4>*>(packed.data) + offset + lane_number();
  }

  template <unsigned Tiles>
  IMBREX_DEVICE void add_to(Accumulator* scores, unsigned first_column) const {
    if (packed_.data == nullptr) return;
    const auto stride = static_cast<unsigned>(packed_.column_stride());
    IMBREX_UNROLL
    for (unsigned j = 0; j < Tiles; j += 2) {
      const Words<4> chunk = read(chunks_ + Index{first_column / 16 + j / 2} * stride);
      IMBREX_UNROLL
      for (unsigned i = 0; i < 8; i += 2) {
        const Pair<float> bias = widen_pair<T>(chunk.at[i / 2]);
        scores[j + i / 4].at[i % 4] += bias.first;
        scores[j + i / 4].at[i % 4 + 1] += bias.second;
      }
    }
  }

 private:
  const View& packed_;
  const Words<4>* chunks_ = nullptr;
};

}  // namespace imbrex::tile::cuda
