// What cross-entropy shares with its fusion into an output layer.
#pragma once

#include "ops/check.h"
#include "ops/layout.h"

namespace imbrex::ops {

// `logits` has the classes last. The targets' values are not checked.
void check_loss(const Check& check, const CrossEntropy& problem, const Dims& logits, const Tensor& statistics,
                const char* loss_name, const Tensor& loss);

// Where each row's loss goes. After the staging has finished, `finish_loss` completes the reduction.
Tensor each_loss(Staging& staging, const CrossEntropy& problem, const Tensor& loss);
void finish_loss(const Context& context, const CrossEntropy& problem, const Tensor& statistics, const Tensor& loss);

// The gradient of each row's loss, which may need broadcasting.
Tensor each_dloss(const Context& context, Staging& staging, const CrossEntropy& problem, const Tensor& statistics,
                  const Tensor& dloss);

}  // namespace imbrex::ops
