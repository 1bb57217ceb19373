// Rounds and packs a weight into one piece of memory, which can serve any number of products.
#pragma once

#include "imbrex/tile/cpu/gemm/fixed_scaling.h"
#include "imbrex/tile/cpu/gemm/packed.h"
#include "imbrex/tile/cpu/gemm/weight_recipe.h"

namespace imbrex::tile::cpu {

// Packs a quantised weight. Each task decodes a tile of it into its own cache and packs that at once, so the floats
// never reach memory.
inline void pack_decoding(const Context& context, const StoredWeight& weight, const Packing& packing,
                          const PackedMatrix& packed) {
  const Index unit = std::lcm(packing.panel_lines, Index{width});
  const PackJob job{&packing, &packed, std::max<Index>(1, packing.group_lines / round_up(48, unit))};
  const Index longest = weight.rows_are_lines() ? packed.block_k : job.task_lines();
  const Index stride = round_up(longest + StoredWeight::spare_floats, line_floats) | line_floats;
  const Index tile_floats = stride * (weight.rows_are_lines() ? job.task_lines() : packed.block_k);
  packed.clear_flags();
  Temporaries temporaries(context);
  const int workers = workers_for(context, job.tasks(), weight.lines() * weight.size_k());
  const WorkerScratch scratch(temporaries, workers, tile_floats + packing_scratch(packing.group_lines));
  for_each_task(context, job.tasks(), workers, [&](Index number, int worker) {
    const PackTask task = job.task(number);
    const Span steps{task.block * packed.block_k, packed.k_of(task.block)};
    const Span rows = weight.rows_are_lines() ? task.lines : steps,
               columns = weight.rows_are_lines() ? steps : task.lines;
    const float* first = weight.read(rows.first, columns, scratch[worker]);
    for (Index row = 1; row < rows.count; ++row) weight.read(rows.first + row, columns, scratch[worker] + row * stride);
    const AnyMatrix tile{const_cast<float*>(first), stride, 1};
    packing.pack(packed.part(task, weight.rows_are_lines() ? tile.transposed() : tile), {{0, task.lines.count}, 0}, {},
                 scratch[worker] + tile_floats);
  });
}

// One piece of memory holds a head and the arrays that the recipe needs. The panels follow it, or lie elsewhere.
class PackedWeight {
 public:
  struct alignas(64) Head {
    WeightRecipe recipe;
    bool has_panels = true;
    bool changes_quietly = false;  // It has once changed where its fingerprint did not.
    std::uint64_t checksum = 0;    // This is the source's checksum, if the memory is kept.
  };

  // Reads memory that `describe` has filled.
  PackedWeight(const StoredWeight& weight, const MicroKernel& kernel, void* memory)
      : weight_(weight),
        kernel_(kernel),
        memory_(static_cast<char*>(memory)),
        places_(weight, kernel, head().recipe),
        panels_(head().has_panels ? memory_ + places_.panels : nullptr) {}

  static Index bytes(const StoredWeight& weight, const MicroKernel& kernel, const Head& head) {
    const Places places(weight, kernel, head.recipe);
    return head.has_panels ? places.end : places.panels;
  }

  // Fills all of the memory but the panels.
  static PackedWeight describe(const StoredWeight& weight, const MicroKernel& kernel, const RecipeChoice& choice,
                               const Head& head, void* memory) {
    new (memory) Head(head);
    const PackedWeight packed(weight, kernel, memory);
    if (head.recipe.is_usable) packed.copy_arrays(choice);
    return packed;
  }

  // Fills the panels, which go into the temporaries if the memory has no room for them. Returns false if some line is
  // too small for its squares.
  bool pack(const Context& context, Temporaries& temporaries) {
    if (!head().has_panels) panels_ = temporaries.take<char>(layout().bytes());
    Temporaries passing(context);
    const FixedScaling scaling(passing, kernel_.format, weight_.size_k());
    const float* sizes = step_sizes();
    scaling.fill([&](auto at) { return sizes != nullptr ? inverse_size(at.load(sizes)) : Floats(1.F); });
    const PackedMatrix packed = packed_matrix(passing, layout(), weight_.operand(centre()), weight_.size_k(),
                                              scaling.get(), /*sums=*/false, panels_);
    weight_.is_quantized() ? pack_decoding(context, weight_, kernel_.b, packed)
                           : pack_operands(context, {&kernel_.b, &packed});
    return !packed.has_flags();
  }

  Head& head() const { return *reinterpret_cast<Head*>(memory_); }
  const WeightRecipe& recipe() const { return head().recipe; }
  const float* centre() const { return recipe().is_centred ? floats_at(places_.centre) : nullptr; }
  const float* step_sizes() const { return recipe().is_equalised ? floats_at(places_.step_sizes) : nullptr; }
  const float* line_squares() const { return floats_at(places_.line_squares); }  // Only an integer format has them.

  // Each row is one of the recipe's exact lines, with the weight's own values.
  Matrix<float> exact_lines() const { return {floats_at(places_.exact_lines), weight_.size_k(), 1}; }

  // The result has no statistics.
  PackedMatrix matrix() const { return packed_view(layout(), weight_.operand(centre()), weight_.size_k(), panels_); }

 private:
  struct Places {
    Places(const StoredWeight& weight, const MicroKernel& kernel, const WeightRecipe& recipe) {
      const auto next = [&](Index bytes) {
        return std::exchange(end, end + (recipe.is_usable ? round_up(bytes, 64) : 0));
      };
      constexpr Index each = sizeof(float);
      centre = next(recipe.is_centred ? each * centre_floats(weight.columns()) : 0);
      step_sizes = next(recipe.is_equalised ? each * weight.size_k() : 0);
      line_squares = next(kernel.format != NumberFormat::bfloat16 ? each * weight.lines() : 0);
      exact_lines = next(each * recipe.exact_count * weight.size_k());
      panels = next(PackedLayout(kernel, kernel.b, weight.lines(), weight.size_k()).bytes());
    }

    Index centre, step_sizes, line_squares, exact_lines, panels, end = sizeof(Head);
  };

  float* floats_at(Index place) const { return reinterpret_cast<float*>(memory_ + place); }
  PackedLayout layout() const { return {kernel_, kernel_.b, weight_.lines(), weight_.size_k()}; }

  void copy_arrays(const RecipeChoice& choice) const {
    const Index size_k = weight_.size_k();
    if (recipe().is_centred) std::copy_n(choice.centre, centre_floats(weight_.columns()), floats_at(places_.centre));
    if (recipe().is_equalised) std::copy_n(choice.step_sizes, size_k, floats_at(places_.step_sizes));
    if (choice.line_squares != nullptr)
      std::copy_n(choice.line_squares, weight_.lines(), floats_at(places_.line_squares));
    for (Index number = 0; number < recipe().exact_count; ++number) {
      for (Index k = 0; k < size_k; ++k) *exact_lines().at(number, k) = weight_.at(k, recipe().exact_lines[number]);
    }
  }

  const StoredWeight& weight_;
  const MicroKernel& kernel_;
  char* memory_;
  Places places_;
  char* panels_;
};

}  // namespace imbrex::tile::cpu
