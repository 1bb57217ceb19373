#pragma once

#include "imbrex/kernels/vocabulary.h"
#include "imbrex/tile/half.h"
#include "imbrex/tile/view.h"

namespace imbrex::kernels {

// The host works these out in double precision.
struct AdamWStep {
  float sign;                // -1 to maximise
  float decay;               // 1 - rate * weight decay
  float mean_rate;           // 1 - beta1
  float beta2, square_rate;  // 1 - beta2
  float step_size;           // rate / (1 - beta1^t)
  float unbias;              // 1 / sqrt(1 - beta2^t)
  float epsilon;

  template <class V>
  IMBREX_KERNEL void observe(V gradient, V& mean, V& square) const {
    mean = fma(gradient * sign - mean, V(mean_rate), mean);
    square = fma(gradient * square_rate, gradient, square * beta2);
  }

  template <class V>
  IMBREX_KERNEL V moved(V parameter, V mean, V square) const {
    return fma(mean / fma(sqrt(square), V(unbias), V(epsilon)), V(-step_size), parameter * decay);
  }

  // Without a gradient the moments decay to subnormals, where rounding holds them for good and Intel's cores take a
  // hundred times as long. They become zero instead, if they are too small to show beside the parameter and epsilon.
  template <class V>
  IMBREX_KERNEL void flush_decayed(V parameter, V gradient, V& mean, V& square) const {
    const V limit = where(gradient == 0.F, V(0x1p-126F), V(0.F));
    mean = where(abs(mean) < min(limit, abs(parameter) * (epsilon * 0x1p-32F)), V(0.F), mean);
    square = where(square < (epsilon > unbias * 0x1p-38F ? limit : V(0.F)), V(0.F), square);
  }
};

template <class T>
struct AdamW : AdamWStep {
  using Operands = List<InOut<T>, In<T>, InOut<T>, InOut<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V& parameter, V gradient, V& mean, V& square) const {
    observe(gradient, mean, square);
    parameter = moved(parameter, mean, square);
    flush_decayed(parameter, gradient, mean, square);
  }
};

template <class T>
struct AmsGrad : AdamWStep {
  using Operands = List<InOut<T>, In<T>, InOut<T>, InOut<T>, InOut<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V& parameter, V gradient, V& mean, V& square, V& largest_square) const {
    observe(gradient, mean, square);
    largest_square = max(largest_square, square);
    parameter = moved(parameter, mean, largest_square);
    flush_decayed(parameter, gradient, mean, square);
  }
};

// Kahan's sum, for a parameter in 16 bits: an update too small to move it is kept, and added to the next.
template <class Update>
struct Compensated {
  using Operands = Joined<List<InOut<float>>, typename Update::Operands>;
  Update update;
  Format format;  // the parameter's

  template <class V, class... Others>
  IMBREX_KERNEL void operator()(V& compensation, V& parameter, Others&... others) const {
    // What rounding left out cannot move the value that it was left out of. If it could, the parameter has been set
    // anew, as by pruning, and it is dropped. The factor allows for the compensation's own rounding.
    const auto is_of_this_value = rounded(fma(compensation, V(0.99F), parameter)) == parameter;
    V exact = parameter + where(is_of_this_value, compensation, V(0.F));
    update(exact, others...);
    parameter = rounded(exact);
    compensation = where(abs(parameter) < infinity, exact - parameter, V(0.F));
  }

  template <class V>
  IMBREX_KERNEL V rounded(V exact) const {
    return format == Format::bfloat16  ? BFloat16::widen(BFloat16::narrow(exact))
           : format == Format::float16 ? Float16::widen(Float16::narrow(exact))
                                       : exact;
  }
};

}  // namespace imbrex::kernels
