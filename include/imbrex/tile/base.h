// What every layer shares. This and the other headers beside it keep to the C++17 of GCC 7 and nvcc.
#pragma once

#include <cstddef>
#include <cstdint>

#define IMBREX_API __attribute__((visibility("default")))

#ifdef __CUDACC__
#define IMBREX_KERNEL __host__ __device__ __forceinline__
#else
#define IMBREX_KERNEL inline
#endif

namespace imbrex {

using Index = std::int64_t;

template <class... Items>
struct List {
  static constexpr int size = sizeof...(Items);
};

template <class... First, class... Second>
List<First..., Second...> join(List<First...>, List<Second...>);

template <class First, class Second>
using Joined = decltype(join(First{}, Second{}));

template <class T>
struct Pair {
  T first, second;
};

IMBREX_KERNEL constexpr Index ceil_div(Index count, Index step) { return (count + step - 1) / step; }
IMBREX_KERNEL constexpr Index round_up(Index count, Index step) { return ceil_div(count, step) * step; }

}  // namespace imbrex
