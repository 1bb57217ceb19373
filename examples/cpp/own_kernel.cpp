// A tutorial's kernel, called from C++.
#include <imbrex/kernel.h>
#include <imbrex/openmp.h>
#include <imbrex/runtime.h>

#include <iostream>
#include <numeric>

#include "../tutorials/softmax.h"

int main() {
  constexpr Index rows = 512, columns = 300;
  std::vector<float> x(rows * columns), y(rows * columns);
  std::generate(x.begin(), x.end(), [angle = 0.F]() mutable { return std::sin(angle += 0.1F); });

  imbrex::HostWorkspace workspace;
  const imbrex::Context context{&workspace, imbrex::openmp_threads()};
  imbrex::run(context, imbrex::bind(Softmax{}),
              {imbrex::Tensor::dense(x.data(), {rows, columns}), imbrex::Tensor::dense(y.data(), {rows, columns})});

  const double mean_total = std::accumulate(y.begin(), y.end(), 0.0) / rows;
  std::cout << "on " << imbrex::target_name() << ", a row of the softmax sums to " << mean_total << '\n';
  return std::abs(mean_total - 1) < 1e-5 ? 0 : 1;
}
