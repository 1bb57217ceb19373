// Orthogonalises Muon's updates by Newton-Schulz iteration.
//
// A step multiplies X by P = a I + b G + c G G, where G = X X^T. That turns G into P G P, so for a wide X several steps
// are taken on the small G alone, and their P are multiplied together. All of these matrices are polynomials of the
// first G. Their products are therefore symmetric, and only one triangle of each is computed.
//
// A narrow product scales a block by its largest element. Beside P's large diagonal it would round the other elements
// coarsely, and all the same way if the rows of X are alike. So P is held as a multiple of I plus the rest.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <exception>

#include "imbrex/runtime.h"
#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

// Each step on the Gram matrix alone multiplies its rounding errors by twelve, so it is soon formed again.
constexpr Index most_gram_steps = 3;

void mirror_lower_triangle(const Context& context, const Tensor& square) {
  const Index size = square.sizes[0], half = size / 32 * 16;
  if (half == 0) {
    const tile::Matrix<float> matrix{static_cast<float*>(square.data), square.strides[0], 1};
    for (Index row = 0; row < size; ++row) {
      for (Index column = 0; column < row; ++column) *matrix.transposed().at(row, column) = *matrix.at(row, column);
    }
    return;
  }
  const Tensor top = square.narrowed(0, 0, half), bottom = square.narrowed(0, half, size - half);
  copy(context, bottom.narrowed(1, 0, half).transposed(), top.narrowed(1, half, size - half));
  mirror_lower_triangle(context, top.narrowed(1, 0, half));
  mirror_lower_triangle(context, bottom.narrowed(1, half, size - half));
}

// Holds the iteration's working memory for one matrix.
class Iteration {
 public:
  Iteration(const Context& context, const NewtonSchulz& options, const Tensor& matrix)
      : context_(context),
        options_(options),
        staging_(context),
        size_(std::min(matrix.sizes[0], matrix.sizes[1])),
        result_(as_wide(matrix)),
        x_(result_),
        next_x_(as_wide(staging_.empty(matrix.sizes))),
        gram_(empty_square()),
        polynomial_(empty_square()),
        total_(empty_square()),
        spare_(empty_square()),
        b_(staging_.filled({}, options.b)) {}

  void run() {
    normalise();
    const Index stride = 2 * x_.sizes[1] > 3 * size_ ? most_gram_steps : 1;
    for (Index first = 0; first < options_.steps; first += stride) take_steps(std::min(stride, options_.steps - first));
    if (x_.data != result_.data) copy(context_, x_, result_);
  }

 private:
  static Tensor as_wide(const Tensor& matrix) {
    return matrix.sizes[0] > matrix.sizes[1] ? matrix.transposed() : matrix;
  }

  // Its rows are an odd number of cache lines apart, so that a column does not crowd into a few sets of the cache.
  Tensor empty_square() { return staging_.empty({size_, round_up(size_, 32) + 16}).narrowed(1, 0, size_); }

  // The iteration converges only if no singular value is much over one.
  void normalise() {
    const Tensor factor = staging_.empty({});
    mul(context_, x_, x_, next_x_);
    sum(context_, next_x_, factor);
    float& value = *static_cast<float*>(factor.data);
    value = std::max(std::sqrt(value), options_.epsilon);
    map(context_, kernels::Div<float>{}, {x_, factor, x_});
  }

  // The latest P is `shift` I + polynomial_, and the product of all so far is `total_shift` I + total_.
  void take_steps(Index count) {
    symmetric_product(x_, x_.transposed(), gram_);
    float shift = polynomial_of_gram(total_), total_shift = shift;
    for (Index step = 1; step < count; ++step) {
      const Tensor& latest = step == 1 ? total_ : polynomial_;
      shifted_product(shift, latest, gram_, spare_);
      shifted_product(shift, latest, spare_, gram_);
      shift = polynomial_of_gram(polynomial_);
      shifted_product(shift, polynomial_, total_, spare_);
      add(context_, spare_, polynomial_, total_shift, spare_);
      std::swap(total_, spare_);
      total_shift = total_shift * shift + remove_mean_of_diagonal(total_);
    }
    gemm(context_, {total_, x_, next_x_});
    add(context_, next_x_, x_, total_shift, next_x_);
    std::swap(x_, next_x_);
  }

  // Returns the multiple of I that has to be added to `out` to make P.
  float polynomial_of_gram(const Tensor& out) const {
    symmetric_product(gram_, gram_, spare_);
    mul(context_, gram_, b_, out);
    add(context_, out, spare_, options_.c, out);
    return options_.a + remove_mean_of_diagonal(out);
  }

  float remove_mean_of_diagonal(const Tensor& square) const {
    const tile::Matrix<float> matrix{static_cast<float*>(square.data), square.strides[0], 1};
    double trace = 0;
    for (Index row = 0; row < size_; ++row) trace += static_cast<double>(*matrix.at(row, row));
    const auto mean = static_cast<float>(trace / static_cast<double>(size_));
    for (Index row = 0; row < size_; ++row) *matrix.at(row, row) -= mean;
    return mean;
  }

  // Computes (shift I + left) right.
  void shifted_product(float shift, const Tensor& left, const Tensor& right, const Tensor& out) const {
    symmetric_product(left, right, out);
    add(context_, out, right, shift, out);
  }

  void symmetric_product(const Tensor& left, const Tensor& right, const Tensor& out) const {
    Gemm product{left, right, out};
    product.is_lower_triangle = true;
    gemm(context_, product);
    mirror_lower_triangle(context_, out);
  }

  const Context& context_;
  const NewtonSchulz& options_;
  Staging staging_;
  Index size_;
  Tensor result_, x_, next_x_, gram_, polynomial_, total_, spare_, b_;
};

// Gives each thread whole matrices, which then stay in its own cache and need no barrier between their products.
class OneThreadEach {
 public:
  OneThreadEach(const Context& context, const NewtonSchulz& options, const Tensor& matrices)
      : context_(context),
        options_(options),
        matrices_(matrices),
        workers_(static_cast<std::size_t>(std::min<Index>(context.threads.count, matrices.sizes[0]))) {}

  void run() {
    const auto work = [](Index first, Index end, void* self) {
      for (; first < end; ++first) static_cast<OneThreadEach*>(self)->run_worker(static_cast<std::size_t>(first));
    };
    context_.threads.run(static_cast<Index>(workers_.size()), work, this);
    for (const Worker& worker : workers_) {
      if (worker.error) std::rethrow_exception(worker.error);
      if (context_.counts == nullptr) continue;
      context_.counts->narrow += worker.counts.narrow;
      context_.counts->guarded += worker.counts.guarded;
    }
  }

 private:
  struct Worker {
    PrecisionCounts counts;
    std::exception_ptr error;
  };

  void run_worker(std::size_t number) noexcept {
    HostWorkspace workspace;
    Context own = context_;
    own.workspace = &workspace;
    own.threads = {};
    own.counts = &workers_[number].counts;
    try {
      for (Index entry = next_++; entry < matrices_.sizes[0]; entry = next_++)
        Iteration(own, options_, matrices_.selected(0, entry)).run();
    } catch (...) {
      workers_[number].error = std::current_exception();
    }
  }

  const Context& context_;
  const NewtonSchulz& options_;
  const Tensor& matrices_;
  std::vector<Worker> workers_;
  std::atomic<Index> next_{0};
};

// Returns how many of the matrices get one thread each. All the threads work together on the others.
Index taken_by_single_threads(const Context& context, const Dims& sizes) {
  constexpr Index too_small_to_share = 1 << 15, largest = 1 << 20;
  const Index threads = context.threads.count, elements = sizes[1] * sizes[2];
  if (threads == 1 || sizes[0] == 1 || elements > largest || !target_of(context).traits.has_cpu_kernels) return 0;
  const Index left_over = sizes[0] % threads;
  return elements <= too_small_to_share || 2 * left_over > threads ? sizes[0] : sizes[0] - left_over;
}

}  // namespace

void orthogonalise(const Context& context, const NewtonSchulz& options, const Tensor& matrices) {
  const Check check("orthogonalise");
  if (has_device_memory(context)) check.fail("it is not for a GPU");
  if (matrices.rank() != 3 || !(matrices.dtype == float32)) check.fail("matrices must be a batch of float32 matrices");
  if (matrices.elements() == 0) return;
  if (!is_contiguous(matrices)) check.fail("matrices must be contiguous");
  const Index apart = taken_by_single_threads(context, matrices.sizes);
  if (apart > 0) OneThreadEach(context, options, matrices.narrowed(0, 0, apart)).run();
  for (Index entry = apart; entry < matrices.sizes[0]; ++entry)
    Iteration(context, options, matrices.selected(0, entry)).run();
}

}  // namespace imbrex::ops
