// Prepares attention's operands, and chooses the MMA atom that multiplies them.
#pragma once

#include <stdexcept>

#include "imbrex/tile/cuda/aligned.cuh"
#include "imbrex/tile/cuda/main_loop.cuh"

namespace imbrex::tile::cuda {

// The two sides of a problem, aligned and in one format.
class Sides {
 public:
  Sides(const Context& context, const AttentionWork& work, const View& dout) : temporaries_(context) {
    if (architecture(context) < ampere) throw std::runtime_error("imbrex's attention needs sm_80 or later");
    if (std::max(work.head_size, work.value_size) > largest_head)
      throw std::runtime_error("on a GPU, imbrex's attention takes heads of at most 256 elements");
    if (work.query.format == work.key.format && work.query.format == work.value.format) format_ = work.query.format;
    const auto side = [&](const View& heads, const View& values, Index length) {
      return Side{aligned(context, temporaries_, heads, work.scores, length, work.head_size, format_),
                  values.data == nullptr
                      ? values
                      : aligned(context, temporaries_, values, work.scores, length, work.value_size, format_),
                  length};
    };
    queries = side(work.query, dout, work.scores.rows());
    keys = side(work.key, work.value, work.scores.columns());
  }

  // Floats are always at full precision, as in stock's kernels.
  template <class Use>
  void with_atom(Use use) const {
    if (format_ == Format::float32) return use(SplitAtom{});
    format_ == Format::bfloat16 ? use(HalfAtom<BFloat16>{}) : use(HalfAtom<Float16>{});
  }

  Format format() const { return format_; }

  Side queries{}, keys{};

 private:
  Temporaries temporaries_;
  Format format_ = Format::float32;
};

}  // namespace imbrex::tile::cuda
