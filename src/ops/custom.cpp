// Checks the arguments of a user's kernel against the roles of its operands, and runs it.
#include "ops/custom.h"

#include "ops/launch.h"

namespace imbrex::ops {
namespace {

using tile::Role;
using tile::Schedule;

class Call {
 public:
  Call(const Context& context, const BoundKernel& bound, const std::vector<Tensor>& tensors, const Optional& seed)
      : context_(context), bound_(bound), kernel_(*bound.kernel), check_(bound.name), tensors_(tensors) {
    if (kernel_.schedule == Schedule::attention) check_.fail("a score modifier goes in an ops::Attention");
    check_target(context, check_, kernel_);
    if (kernel_.draws) seed_ = check_.seed("seed", {1, seed});
    // The product's place is taken by its two factors.
    std::size_t taken = kernel_.schedule == Schedule::gemm ? 1 : 0;
    for (const Role role : kernel_.roles) {
      operands_[count_++] = is_tensor(role) && taken < tensors.size() ? tensors[taken] : Optional();
      taken += is_tensor(role) ? 1 : 0;
    }
    if (taken != tensors.size())
      check_.fail("it takes " + std::to_string(taken) + " tensors, but got " + std::to_string(tensors.size()));
  }

  void run() {
    switch (kernel_.schedule) {
      case Schedule::map: return map();
      case Schedule::rows: return rows();
      case Schedule::gemm: return gemm();
      default: return grid();
    }
  }

 private:
  static const char* name(std::size_t number) {
    static constexpr const char* names[tile::max_operands] = {"operand 0", "operand 1", "operand 2",  "operand 3",
                                                              "operand 4", "operand 5", "operand 6",  "operand 7",
                                                              "operand 8", "operand 9", "operand 10", "operand 11"};
    return names[number];
  }

  DType type(std::size_t number) const { return kernel_.are_indices[number] ? int64 : float32; }

  void check_output(std::size_t number, const Dims& sizes) const {
    const Tensor& tensor = *operands_[number];
    check_.shape(name(number), tensor, sizes, type(number));
    for (int axis = 0; axis < tensor.rank() && tensor.elements() > 0; ++axis) {
      if (tensor.strides[axis] == 0 && tensor.sizes[axis] > 1)
        check_.fail(name(number) + std::string(" is written, but several of its elements share their memory"));
    }
  }

  void check_table(std::size_t number, const Dims& sizes) const {
    const Tensor& table = *operands_[number];
    const bool holds_indices = kernel_.are_indices[number];
    const Index rows = table.rank() > 0 ? table.sizes[0] : 1;
    check_.shape(name(number), table, {rows, holds_indices && table.rank() > 0 ? table.sizes[-1] : sizes[-1]},
                 type(number));
    if (holds_indices && !has_dense_rows(table)) check_.fail(name(number) + std::string(" must have contiguous rows"));
  }

  void fit(const Dims& sizes, std::size_t first = 0) {
    for (std::size_t i = first; i < count_; ++i) {
      switch (kernel_.roles[i]) {
        case Role::in: check_.broadcasts(name(i), *operands_[i], sizes); break;
        case Role::per_row: check_.broadcasts(name(i), *operands_[i], sizes.without_last(1), type(i)); break;
        case Role::per_column: check_.shape(name(i), operands_[i], sizes.last(1)); break;
        case Role::table: check_table(i, sizes); break;
        case Role::out:
        case Role::in_out: check_output(i, sizes); break;
        case Role::per_row_out: check_output(i, sizes.without_last(1)); break;
        case Role::column_sum: check_output(i, sizes.last(1)); break;
        case Role::position: operands_[i] = positions(sizes); break;
        default: break;
      }
    }
  }

  void map() {
    fit(operands_[count_ - 1]->sizes);
    ops::map(context_, {bound_, kernel_.map_or_rows}, {operands_, count_}, seed_);
  }

  void rows() {
    Dims sizes;
    for (std::size_t i = 0; i < count_; ++i) {
      if (kernel_.roles[i] == Role::in || kernel_.roles[i] == Role::out)
        sizes = broadcast(sizes, operands_[i]->sizes).value_or(sizes);
    }
    if (sizes.rank() == 0) check_.fail("its rows need a tensor of one or more dimensions");
    fit(sizes);
    for (std::size_t i = 0; i < count_ && sizes[-1] == 0; ++i) {
      if (kernel_.roles[i] == Role::per_row_out) check_.fail("it has a result for each row, but the rows are empty");
    }
    ops::rows(context_, {bound_, kernel_.map_or_rows}, sizes, {operands_, count_}, seed_);
  }

  void gemm() {
    const Tensor &a = tensors_[0], &b = tensors_[1];
    fit(check_.product(a, b), 1);
    ops::gemm(context_, {a, b, *operands_[count_ - 1], {}, {}, seed_}, {bound_, kernel_.gemm},
              {operands_ + 1, count_ - 1});
  }

  void grid() const {
    tile::GridWork work;
    work.seed = seed_;
    for (std::size_t i = 0; i < count_; ++i) {
      const Tensor& tensor = *operands_[i];
      is_written(kernel_.roles[i]) ? check_output(i, tensor.sizes) : check_.type(name(i), tensor, type(i));
      work.arrays[i] = {view_of(tensor), shape_of(tensor.sizes), tensor.rank()};
    }
    try {
      work.tiles = kernel_.tiles(bound_.body, work);
    } catch (const ArgumentError& error) {
      check_.fail(error.what());
    }
    if (work.tiles.x < 0 || work.tiles.y < 0 || work.tiles.z < 0) check_.fail("its number of tiles is negative");
    if (work.tiles.count() > 0) kernel_.grid(context_, bound_.body, work);
  }

  const Context& context_;
  const BoundKernel& bound_;
  const CompiledKernel& kernel_;
  Check check_;
  const std::vector<Tensor>& tensors_;
  Optional operands_[tile::max_operands];
  std::size_t count_ = 0;
  const std::uint64_t* seed_ = nullptr;
};

}  // namespace
}  // namespace imbrex::ops

void imbrex::run(const Context& context, const BoundKernel& bound, const std::vector<Tensor>& tensors,
                 const std::optional<Tensor>& seed) {
  ops::Call(context, bound, tensors, seed).run();
}
