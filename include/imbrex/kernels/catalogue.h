// Every kernel, by schedule. A target compiles what is listed here, and so gets every operator.
#pragma once

#include "imbrex/kernels/activation.h"
#include "imbrex/kernels/adamw.h"
#include "imbrex/kernels/arithmetic.h"
#include "imbrex/kernels/attention.h"
#include "imbrex/kernels/convolution.h"
#include "imbrex/kernels/cross_entropy.h"
#include "imbrex/kernels/dropout.h"
#include "imbrex/kernels/gather.h"
#include "imbrex/kernels/norm.h"
#include "imbrex/kernels/rotary.h"
#include "imbrex/kernels/softmax.h"

namespace imbrex::kernels {

template <class T, template <class, class> class... Kernels>
using WithEachActivation = List<Kernels<T, Gelu>..., Kernels<T, GeluTanh>..., Kernels<T, Silu>...>;

template <class T, template <class, bool> class... Kernels>
using CentredOrNot = List<Kernels<T, true>..., Kernels<T, false>...>;

template <class T>
using Updates = List<AdamW<T>, AmsGrad<T>, Compensated<AdamW<T>>, Compensated<AmsGrad<T>>>;

template <class T>
using MapBodies = Joined<Joined<List<Copy<T>, Fill<T>, Add<T>, Mul<T>, Div<T>, Dropout<T>, Rotary<T>, SoftCap<T>,
                                     SoftCapBackward<T>, FourTaps<T>>,
                                Updates<T>>,
                         WithEachActivation<T, Activate, ActivateBackward, Gate, GateBackward>>;

template <class T>
using RowsBodies =
    Joined<List<SumRows<T>, SumColumns<T>, Softmax<T>, SoftmaxBackward<T>, CrossEntropy<T>, CrossEntropyBackward<T>,
                GatherRows<T>, SumLinkedRows<T>, IsLive<T>, SumColumnProducts<T>, PackedDropout<T>>,
           CentredOrNot<T, Norm, AddNorm, NormBackward>>;

template <class T>
using Epilogues = Joined<List<NoEpilogue, Copy<T>>, WithEachActivation<T, Activate, ActivateBackward, GateBackward>>;

}  // namespace imbrex::kernels
