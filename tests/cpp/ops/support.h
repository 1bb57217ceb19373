#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "imbrex/ops.h"
#include "imbrex/runtime.h"

namespace imbrex::test {

#ifdef __SANITIZE_THREAD__
constexpr int thread_counts[] = {2, 3, 4, 7, 16, 33};
#else
constexpr int thread_counts[] = {3};
#endif

// Every block is fresh, exact in size and full of NaN, so that sanitizers and results both show misuse.
class StrictWorkspace final : public Workspace {
 public:
  void* take(std::size_t bytes) override {
    blocks_.emplace_back(::operator new(bytes, alignment));
    std::fill_n(static_cast<unsigned char*>(blocks_.back().get()), bytes, 0xff);
    return blocks_.back().get();
  }

  void give_back() noexcept override { blocks_.pop_back(); }
  bool is_empty() const { return blocks_.empty(); }

 private:
  static constexpr std::align_val_t alignment{64};

  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, alignment); }
  };

  std::vector<std::unique_ptr<void, Free>> blocks_;
};

inline float& at(const Tensor& tensor, const Dims& index) {
  Index offset = 0;
  for (int axis = -tensor.rank(); axis < 0; ++axis)
    offset += tensor.sizes[axis] == 1 ? 0 : index[axis] * tensor.strides[axis];
  return static_cast<float*>(tensor.data)[offset];
}

template <class Visit>
void for_each(const Dims& sizes, Visit visit) {
  for (Index number = 0; number < sizes.product(); ++number) {
    Dims index = sizes;
    Index rest = number;
    for (int axis = sizes.rank() - 1; axis >= 0; rest /= sizes[axis--]) index[axis] = rest % sizes[axis];
    visit(index);
  }
}

inline std::vector<float> values(std::initializer_list<Tensor> tensors) {
  std::vector<float> all;
  for (const Tensor& tensor : tensors)
    for_each(tensor.sizes, [&](const Dims& index) { all.push_back(at(tensor, index)); });
  return all;
}

// `expected(index)` is in double precision.
template <class Expected>
testing::AssertionResult matches(const Tensor& tensor, Expected expected, double tolerance = 2e-6) {
  double error = 0, size = 0;
  for_each(tensor.sizes, [&](const Dims& index) {
    const double exact = expected(index);
    error += std::pow(at(tensor, index) - exact, 2);
    size += exact * exact;
  });
  // A few elements can be small by chance, while their terms are not.
  if (std::sqrt(error) <= tolerance * (std::sqrt(size) + 4)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "error " << std::sqrt(error) << " in a result of norm " << std::sqrt(size);
}

class OpsTest : public testing::Test {
 protected:
  static inline Index most_workers = 0, regions = 0;

  void TearDown() override { EXPECT_TRUE(workspace_.is_empty()); }

  Context on_threads(int count) {
    const auto run = [](Index workers, Threads::Task task, void* state) {
      most_workers = std::max(most_workers, workers);
      ++regions;
      std::vector<std::thread> threads;
      threads.reserve(workers);
      for (Index worker = 0; worker < workers; ++worker) threads.emplace_back(task, worker, worker + 1, state);
      for (std::thread& thread : threads) thread.join();
    };
    return {&workspace_, {count, run}};
  }

  Index up_to(Index most) { return std::uniform_int_distribution<Index>(1, most)(generator_); }

  Tensor unwritten(const Dims& sizes) {
    return Tensor::dense(memory_.emplace_back(sizes.product(), std::numeric_limits<float>::quiet_NaN()).data(), sizes);
  }

  Tensor random(const Dims& sizes) { return randomised(unwritten(sizes)); }

  Tensor randomised(const Tensor& tensor) {
    for_each(tensor.sizes, [&](const Dims& index) { at(tensor, index) = normal_(generator_); });
    return tensor;
  }

  // Its axes lie in any order, perhaps with gaps.
  Tensor unwritten_anyhow(const Dims& sizes) {
    std::vector<int> order(sizes.rank());
    for (int axis = 0; axis < sizes.rank(); ++axis) order[axis] = sizes.rank() - 1 - axis;
    if (up_to(2) == 1) std::shuffle(order.begin(), order.end(), generator_);
    Dims strides = sizes;
    Index stride = up_to(5) == 1 ? 2 : 1, last = 0;
    for (const int axis : order) {
      strides[axis] = stride;
      last += (sizes[axis] - 1) * stride;
      stride = stride * sizes[axis] + (up_to(3) == 1 ? 3 : 0);
    }
    return {unwritten({last + 1}).data, float32, sizes, strides};
  }

  Tensor random_anyhow(const Dims& sizes) { return randomised(unwritten_anyhow(sizes)); }

  Tensor indices(const Dims& sizes, Index count) {
    auto& numbers = numbers_.emplace_back(sizes.product());
    std::generate(numbers.begin(), numbers.end(), [&] { return up_to(count) - 1; });
    return Tensor::dense(numbers.data(), sizes, int64);
  }

  // `run(context)` returns the outputs' values.
  template <class Run>
  void expect_same_bits_on_64_threads(Run run) {
    const std::vector<float> alone = run(on_threads(1));
    for (const int count : thread_counts) EXPECT_TRUE(run(on_threads(count)) == alone) << count;
    most_workers = 0;
    EXPECT_TRUE(run(on_threads(64)) == alone);
    EXPECT_GE(most_workers, 56);  // whole tiles do not always divide by 64
  }

  const Context& context() const { return context_; }

 private:
  StrictWorkspace workspace_;
  Context context_ = on_threads(3);
  std::mt19937 generator_{1};  // NOLINT(cert-msc32-c, cert-msc51-cpp): a failure must repeat
  std::normal_distribution<float> normal_;
  std::deque<std::vector<float>> memory_;
  std::deque<std::vector<Index>> numbers_;
};

}  // namespace imbrex::test
