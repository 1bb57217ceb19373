// Runs a kernel on checked tensors, with the target's schedule.
#pragma once

#include <functional>

#include "ops/layout.h"
#include "targets/target.h"

namespace imbrex::ops {

// Refers to a kernel's operands, and is valid only during the call that it is passed to.
class Operands {
 public:
  Operands(std::initializer_list<Optional> list) : Operands(list.begin(), list.size()) {}
  Operands(const Optional* first, std::size_t count) : first_(first), count_(count) {}

  const Optional* begin() const { return first_; }
  const Optional* end() const { return first_ + count_; }
  std::size_t size() const { return count_; }

 private:
  const Optional* first_;
  std::size_t count_;
};

// What a launch needs of a kernel, without its type.
template <class Work>
class Kernel {
 public:
  template <class Body>
  Kernel(const Body& body) : body_(&body), roles_(roles_of(typename Body::Operands{})) {
    launch_ = [](const Context& context, const void* erased, const Work& work) {
      target_of(context).launch(context, *static_cast<const Body*>(erased), work);
    };
  }

  Kernel(const BoundKernel& bound, CompiledKernel::Launch<Work> launch)
      : body_(bound.body), roles_(bound.kernel->roles.begin()), launch_(launch) {}

  tile::Role role(int operand) const { return roles_[operand]; }
  void operator()(const Context& context, const Work& work) const { launch_(context, body_, work); }

 private:
  template <class... Tags>
  static const tile::Role* roles_of(List<Tags...> /*operands*/) {
    static constexpr tile::Role roles[tile::max_operands] = {Tags::role...};
    return roles;
  }

  const void* body_;
  const tile::Role* roles_;
  CompiledKernel::Launch<Work> launch_;
};

// The operands broadcast to the last, which is an output.
void map(const Context& context, const Kernel<tile::Work>& kernel, Operands operands,
         const std::uint64_t* seed = nullptr);

// The operands broadcast to `sizes`, whose last axis is the row. Per-row ones come without that axis.
void rows(const Context& context, const Kernel<tile::Work>& kernel, const Dims& sizes, Operands operands,
          const std::uint64_t* seed = nullptr);

// A result gains left (rows by rank) times right (rank by columns). The sums are in float32, and an update of zeros
// changes no bit. A CPU reads float32 with contiguous rows in place, and copies anything else first.
struct LowRankUpdate {
  Tensor left, right;
};

struct Gemm {
  Tensor a, b, c;           // All are matrices, or batches that broadcast to c's.
  Optional bias_or_c = {};  // It broadcasts to c, and may be c.
  Optional a_row_sums = {};
  const std::uint64_t* seed = nullptr;          // The epilogue draws from it.
  NumberFormat format = NumberFormat::float32;  // A is rounded to this. Beside either kind of FP8, B goes to e4m3.
  tile::PackedOperand *packed_a = nullptr, *packed_b = nullptr;  // int8 may pack these ahead, as the data.
  bool is_forward = false;                                       // A linear layer is in its forward pass.
  bool b_is_weight = false;                                      // A layer's weight may be kept packed.

  // If this is set, it holds B's elements, or their transpose, and `b` gives only the sizes.
  std::optional<tile::QuantizedMatrix> quantized_b = {};
  bool transposes_quantized_b = false;

  std::optional<LowRankUpdate> update = {};  // It is added before the epilogue, and never to a batch.

  bool is_lower_triangle = false;  // What lies above the diagonal of c may be left as it was.
};

// The epilogue's operands after the product have c's shape.
void gemm(const Context& context, const Gemm& product, const Kernel<tile::GemmWork>& epilogue = kernels::NoEpilogue{},
          Operands operands = {});

// Calls `use` with a context in which products round the A of this one only once. It must not write to that A.
void share_input(const Context& context, const Gemm& product, const std::function<void(const Context&)>& use);

// These keep A or B of a product as int8 packs it. The bytes are zero if the product would not be in int8. Only the
// sizes and strides of the other tensors matter.
Index packed_bytes(const Context& context, const Gemm& product, bool of_a);
void pack_ahead(const Context& context, const Gemm& product);

inline void fill(const Context& context, const Tensor& out, float value) {
  map(context, kernels::Fill<float>{value}, {out});
}

// The operand for a Position: each element's number, in the order of the axes.
inline Tensor positions(const Dims& sizes) { return Tensor::dense(nullptr, sizes); }

}  // namespace imbrex::ops
