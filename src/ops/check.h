// Argument checks whose messages name the operator, the argument and what was expected.
#pragma once

#include <string>

#include "imbrex/ops.h"

namespace imbrex::ops {

std::string describe(const Dims& sizes);

// The shape that both broadcast to, if there is one.
std::optional<Dims> broadcast(const Dims& a, const Dims& b);

class Check {
 public:
  explicit Check(const char* operation) : operation_(operation) {}

  [[noreturn]] void fail(const std::string& message) const;
  [[noreturn]] void fail_range(const std::string& message) const;

  // The 16-bit floats pass for float32.
  void type(const char* name, const Tensor& tensor, DType expected = float32) const;

  // These also check the type.
  void shape(const char* name, const Tensor& tensor, const Dims& expected, DType type = float32) const;
  void shape(const char* name, const Optional& tensor, const Dims& expected) const;
  void least_rank(const char* name, const Tensor& tensor, int rank) const;
  void broadcasts(const char* name, const Tensor& tensor, const Dims& to, DType type = float32) const;

  void probability(const char* name, double value) const;

  // Returns the axis counted from the front.
  int axis(const Tensor& tensor, int axis) const;

  // Also checks the probability, which goes by `name`. Null if that is zero.
  const std::uint64_t* seed(const char* name, const Dropout& dropout) const;

  // The factors of a matrix product. Returns its shape.
  Dims product(const Tensor& input, const Tensor& other) const;

  // A linear layer's arguments. Returns its number of outputs.
  Index layer(const Tensor& input, const Tensor& weight, const Optional& bias) const;

 private:
  const char* operation_;
};

}  // namespace imbrex::ops
