// A user's kernel without its type, as the library runs it. kernel.h makes one.
#pragma once

#include <optional>
#include <vector>

#include "imbrex/tensor.h"
#include "imbrex/tile/context.h"
#include "imbrex/tile/operands.h"
#include "imbrex/tile/work.h"

namespace imbrex {

namespace kernels {
template <class T>
struct Attention;
}

namespace tile::cpu {
struct Drivers;
}

constexpr std::size_t max_body_bytes = 96;

struct CompiledKernel {
  template <class Work>
  using Launch = Foreign<void(const Context&, const void* body, const Work&)>;
  template <class Work>
  using Attend = Foreign<void(const Context&, const void* modifier, const kernels::Attention<float>&, const Work&)>;

  tile::Schedule schedule;
  bool is_for_device, draws;
  Items<tile::Role> roles;  // The roles leave out the tiles.
  Items<bool> are_indices;

  // Only the launches of its own schedule are set.
  Launch<tile::Work> map_or_rows = {};
  Launch<tile::GemmWork> gemm = {};
  Attend<tile::AttentionWork> attention = {};
  Attend<tile::AttentionBackwardWork> attention_backward = {};
  Launch<tile::GridWork> grid = {};
  Foreign<tile::Tiles(const void* body, const tile::GridWork&)> tiles = {};
};

// A kernel with the values of its members.
struct BoundKernel {
  const CompiledKernel* kernel = nullptr;
  const char* name = "kernel";
  alignas(8) char body[max_body_bytes] = {};
};

// `tensors` are a GEMM's two factors, and then one for each operand that has memory. Throws ArgumentError.
IMBREX_API void run(const Context& context, const BoundKernel& bound, const std::vector<Tensor>& tensors,
                    const std::optional<Tensor>& seed = {});

// Returns the drivers of the CPU target in use.
IMBREX_API const tile::cpu::Drivers& cpu_drivers();

}  // namespace imbrex
