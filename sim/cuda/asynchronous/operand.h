// An operand in shared memory, which a product is reading from its start to its wait.
#pragma once

#include <vector>

#include "sim/cuda/layouts.h"
#include "sim/cuda/numbers.h"

namespace imbrex::sim::cuda {

class SharedOperand {
 public:
  SharedOperand(std::uint64_t descriptor, Number type, bool is_transposed, int first_lane, int lanes);

  // The values lie by K, and then by lane.
  std::vector<float> finish_reading() const;

 private:
  template <class Visit>
  void for_each_line(Visit visit) const;

  Described place_;
  Number type_;
  bool is_transposed_;
  int first_lane_, lanes_;
};

// sums += a b for `columns` sums of each row. Products are exact, and the sum is cut towards zero.
void accumulate(float* sums, int stride, const std::vector<float>& a, const std::vector<float>& b, int columns,
                Number type, bool adds);

}  // namespace imbrex::sim::cuda
