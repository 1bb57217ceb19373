// Runs a kernel on checked tensors, with the target's schedule.
#pragma once

#include "ops/layout.h"
#include "targets/target.h"

namespace imbrex::ops {

using Operands = std::initializer_list<Optional>;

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
  void (*launch_)(const Context&, const void*, const Work&);
};

// The operands broadcast to the last, which is an output.
void map(const Context& context, const Kernel<tile::Work>& kernel, Operands operands,
         const std::uint64_t* seed = nullptr);

// The operands broadcast to `sizes`, whose last axis is the row. Per-row ones come without that axis.
void rows(const Context& context, const Kernel<tile::Work>& kernel, const Dims& sizes, Operands operands,
          const std::uint64_t* seed = nullptr);

struct Gemm {
  Tensor a, b, c;        // all matrices, or batches that broadcast to c's
  Optional addend = {};  // broadcasts to c, and may be c
  Optional a_row_sums = {};
};

// The epilogue's operands after the product have c's shape.
void gemm(const Context& context, const Gemm& product, const Kernel<tile::GemmWork>& epilogue = kernels::NoEpilogue{},
          Operands operands = {});

inline void fill(const Context& context, const Tensor& out, float value) {
  map(context, kernels::Fill<float>{value}, {out});
}

// The operand for a Position: each element's number, in the order of the axes.
inline Tensor positions(const Dims& sizes) { return Tensor::dense(nullptr, sizes); }

}  // namespace imbrex::ops
