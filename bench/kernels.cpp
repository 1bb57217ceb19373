// The C++ operators without Python, beside OpenBLAS or BLIS and oneDNN.
#include <benchmark/benchmark.h>

#include <deque>
#include <random>
#include <thread>
#include <vector>

#include "imbrex/ops.h"
#include "imbrex/runtime.h"

#ifdef IMBREX_HAS_BLAS
#include <cblas.h>
#endif
#ifdef IMBREX_HAS_DNNL
#include <dnnl.h>
#endif

namespace imbrex {
namespace {

class Bench {
 public:
  explicit Bench(benchmark::State& state, Precision precision = Precision::highest) : state_(state) {
    const auto run = [](Index workers, Threads::Task task, void* shared) {
#pragma omp parallel for num_threads(workers)
      for (Index worker = 0; worker < workers; ++worker) task(worker, worker + 1, shared);
    };
    context = {&workspace_, {static_cast<int>(std::thread::hardware_concurrency()), run}, nullptr, precision};
  }

  Tensor random(const Dims& sizes) {
    constexpr Index line = 16;
    std::vector<float>& values = memory_.emplace_back(sizes.product() + line);
    for (float& value : values) value = normal_(generator_);
    return Tensor::dense(values.data() + -reinterpret_cast<std::uintptr_t>(values.data()) / sizeof(float) % line,
                         sizes);
  }

  template <class Step>
  void time(const char* unit, Index amount, Step step) {
    for ([[maybe_unused]] const auto round : state_) step();
    state_.counters[unit] = {static_cast<double>(amount), benchmark::Counter::kIsIterationInvariantRate};
  }

  Context context;

 private:
  benchmark::State& state_;
  HostWorkspace workspace_;
  std::deque<std::vector<float>> memory_;
  std::mt19937 generator_{1};  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  std::normal_distribution<float> normal_;
};

using Multiply = void (*)(const Context&, const Tensor& x, const Tensor& weight, const Tensor& y);

void ours(const Context& context, const Tensor& x, const Tensor& weight, const Tensor& y) {
  ops::linear(context, x, weight, {}, y);
}

void linear(benchmark::State& state, Multiply multiply, Precision precision) {
  Bench bench(state, precision);
  const Index m = state.range(0), n = state.range(1), k = state.range(2);
  const Tensor x = bench.random({m, k}), weight = bench.random({n, k}), y = bench.random({m, n});
  bench.time("FLOP", 2 * m * n * k, [&] { multiply(bench.context, x, weight, y); });
}

void products(benchmark::internal::Benchmark* family) {
  family->Args({2048, 2048, 2048})->Args({1576, 3072, 768})->Args({3152, 768, 192})->UseRealTime();
}

BENCHMARK_CAPTURE(linear, imbrex, ours, Precision::highest)->Apply(products);
BENCHMARK_CAPTURE(linear, imbrex_high, ours, Precision::high)->Apply(products);

[[maybe_unused]] float* floats(const Tensor& tensor) { return static_cast<float*>(tensor.data); }

#ifdef IMBREX_HAS_BLAS
void blas(const Context& /*context*/, const Tensor& x, const Tensor& weight, const Tensor& y) {
  const int m = static_cast<int>(y.sizes[0]), n = static_cast<int>(y.sizes[1]), k = static_cast<int>(x.sizes[1]);
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, floats(x), k, floats(weight), k, 0, floats(y), n);
}
BENCHMARK_CAPTURE(linear, blas, blas, Precision::highest)->Apply(products);
#endif

#ifdef IMBREX_HAS_DNNL
void onednn(const Context& /*context*/, const Tensor& x, const Tensor& weight, const Tensor& y) {
  const Index m = y.sizes[0], n = y.sizes[1], k = x.sizes[1];
  dnnl_sgemm('N', 'T', m, n, k, 1, floats(x), k, floats(weight), k, 0, floats(y), n);
}
BENCHMARK_CAPTURE(linear, onednn, onednn, Precision::highest)->Apply(products);
#endif

void attention(benchmark::State& state) {
  Bench bench(state);
  const Dims sizes{24, state.range(0), 64};
  const ops::Attention problem{bench.random(sizes), bench.random(sizes), bench.random(sizes), {}, 0.125F};
  const Tensor out = bench.random(sizes), statistics = bench.random({sizes[0], 2, sizes[1]});
  bench.time("FLOP", 4 * sizes.product() * sizes[1], [&] { ops::attention(bench.context, problem, out, statistics); });
}
BENCHMARK(attention)->Arg(197)->Arg(1024)->UseRealTime();

using Pass = void (*)(const Context&, const Tensor& x, const Tensor& per_row, const Tensor& y);

void one_pass(benchmark::State& state, Pass pass) {
  Bench bench(state);
  const Tensor x = bench.random({state.range(0), 1024}), y = bench.random(x.sizes),
               per_row = bench.random({2, x.sizes[0]});
  bench.time("bytes", 8 * x.elements(), [&] { pass(bench.context, x, per_row, y); });
}

void gelu(const Context& context, const Tensor& x, const Tensor& /*per_row*/, const Tensor& y) {
  ops::activate(context, {ops::Activation::gelu, x}, y);
}

void softmax(const Context& context, const Tensor& x, const Tensor& /*per_row*/, const Tensor& y) {
  ops::softmax(context, x, 1, y);
}

void layer_norm(const Context& context, const Tensor& x, const Tensor& per_row, const Tensor& y) {
  ops::norm(context, {x, x.sizes.last(1), {}, {}, 1e-5F, true, per_row.selected(0, 0), per_row.selected(0, 1)}, y);
}

BENCHMARK_CAPTURE(one_pass, gelu, gelu)->Arg(256)->Arg(16384)->UseRealTime();
BENCHMARK_CAPTURE(one_pass, softmax, softmax)->Arg(256)->Arg(16384)->UseRealTime();
BENCHMARK_CAPTURE(one_pass, layer_norm, layer_norm)->Arg(256)->Arg(16384)->UseRealTime();

}  // namespace
}  // namespace imbrex
