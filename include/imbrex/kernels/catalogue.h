// Every kernel, by schedule. A target compiles what is listed here, and so gets every operator.
#pragma once

#include "imbrex/kernels/activation.h"
#include "imbrex/kernels/adamw.h"
#include "imbrex/kernels/arithmetic.h"
#include "imbrex/kernels/attention.h"
#include "imbrex/kernels/cross_entropy.h"
#include "imbrex/kernels/dropout.h"
#include "imbrex/kernels/layer_norm.h"
#include "imbrex/kernels/softmax.h"

namespace imbrex::kernels {

template <class T>
using MapBodies = List<Copy<T>, Fill<T>, Add<T>, Mul<T>, Div<T>, Dropout<T>, AdamW<T>, AmsGrad<T>,  //
                       Activate<T, Gelu>, ActivateBackward<T, Gelu>,                                //
                       Activate<T, GeluTanh>, ActivateBackward<T, GeluTanh>>;

template <class T>
using RowsBodies = List<SumRows<T>, SumColumns<T>, LayerNorm<T>, LayerNormBackward<T>, Softmax<T>, SoftmaxBackward<T>,
                        CrossEntropy<T>, CrossEntropyBackward<T>>;

template <class T>
using Epilogues = List<NoEpilogue>;

}  // namespace imbrex::kernels
