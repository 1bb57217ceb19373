// `wgmma`: a warpgroup's product of 64 rows, of which each warp holds 16 as it would for `mma.sync`.
#pragma once

#include "imbrex/tile/cuda/ptx.cuh"

namespace imbrex::tile::cuda {

// Before the first product, and after anything else has touched its registers.
IMBREX_DEVICE void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
IMBREX_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
IMBREX_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(Pending) : "memory");
}

// The compiler does not know that a fence or a wait concerns these registers, and would move their uses across it.
IMBREX_DEVICE void pin(float& x) { asm volatile("" : "+f"(x) : : "memory"); }
IMBREX_DEVICE void pin(std::uint32_t& x) { asm volatile("" : "+r"(x) : : "memory"); }

// Keeps arithmetic that should overlap a product in front of its wait. ptxas moves a wait to the top of its basic
// block, so this ends the block, with a loop that never repeats.
IMBREX_DEVICE void end_basic_block() {
  asm volatile(
      "{\n.reg .pred never;\n.reg .b32 count;\nagain:\nmov.u32 count, %nctaid.z;\n"
      "setp.gt.u32 never, count, 1;\n@never bra.uni again;\n}" ::
          : "memory");
}

// These list the sums for each number of columns: by their names in the instruction, and as its operands.
#define IMBREX_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define IMBREX_NAMES_64 \
  IMBREX_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define IMBREX_NAMES_128                                                             \
  IMBREX_NAMES_64                                                                    \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define IMBREX_NAMES_256                                                                         \
  IMBREX_NAMES_128                                                                               \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define IMBREX_SUMS_8(i) "+f"(c[i].at[0]), "+f"(c[i].at[1]), "+f"(c[i].at[2]), "+f"(c[i].at[3])
#define IMBREX_SUMS_32(i) IMBREX_SUMS_8(i), IMBREX_SUMS_8(i + 1), IMBREX_SUMS_8(i + 2), IMBREX_SUMS_8(i + 3)
#define IMBREX_SUMS_64(i) IMBREX_SUMS_32(i), IMBREX_SUMS_32(i + 4)
#define IMBREX_SUMS_128(i) IMBREX_SUMS_64(i), IMBREX_SUMS_64(i + 8)
#define IMBREX_SUMS_256(i) IMBREX_SUMS_128(i), IMBREX_SUMS_128(i + 16)

// `flag` and `rest` name the inputs, whose numbers follow the sums'.
#define IMBREX_WGMMA(columns, kind, flag, rest, ...)                                                                  \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, " flag ", 0;\nwgmma.mma_async.sync.aligned.m64n" #columns kind \
               " {" IMBREX_NAMES_##columns "}, " rest ";\n}"                                                          \
               : IMBREX_SUMS_##columns(0)                                                                             \
               : __VA_ARGS__)

// Both operands are descriptors of shared memory. A transposed one lies across K.
#define IMBREX_FROM_SHARED(Type, type, columns, flag, rest)                                                            \
  template <bool TransposedA, bool TransposedB>                                                                        \
  IMBREX_DEVICE void wgmma(Type /*type*/, Accumulator(&c)[columns / 8], std::uint64_t a, std::uint64_t b, bool adds) { \
    IMBREX_WGMMA(columns, "k16.f32." type "." type, flag, rest, "r"(int{adds}), "l"(a), "l"(b), "n"(int{TransposedA}), \
                 "n"(int{TransposedB}));                                                                               \
  }

// A is in registers, and B lies across K.
#define IMBREX_FROM_REGISTERS(Type, type, columns, flag, rest)                                                    \
  IMBREX_DEVICE void wgmma(Type /*type*/, Accumulator(&c)[columns / 8], const Words<4>& a, std::uint64_t b) {     \
    IMBREX_WGMMA(columns, "k16.f32." type "." type, flag, rest, "r"(1), "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), \
                 "r"(a.at[3]), "l"(b));                                                                           \
  }

#define IMBREX_IN_HALVES(Type, type)                                                       \
  IMBREX_FROM_SHARED(Type, type, 32, "%16", "%17, %18, adds, 1, 1, %19, %20")              \
  IMBREX_FROM_SHARED(Type, type, 64, "%32", "%33, %34, adds, 1, 1, %35, %36")              \
  IMBREX_FROM_SHARED(Type, type, 128, "%64", "%65, %66, adds, 1, 1, %67, %68")             \
  IMBREX_FROM_SHARED(Type, type, 256, "%128", "%129, %130, adds, 1, 1, %131, %132")        \
  IMBREX_FROM_REGISTERS(Type, type, 64, "%32", "{%33, %34, %35, %36}, %37, adds, 1, 1, 1") \
  IMBREX_FROM_REGISTERS(Type, type, 128, "%64", "{%65, %66, %67, %68}, %69, adds, 1, 1, 1")
IMBREX_IN_HALVES(BFloat16, "bf16")
IMBREX_IN_HALVES(Float16, "f16")

// Both lie along K.
#define IMBREX_IN_BYTES(A, B, types)                                                                                   \
  IMBREX_DEVICE void wgmma(A /*of_a*/, B /*of_b*/, Accumulator(&c)[16], std::uint64_t a, std::uint64_t b, bool adds) { \
    IMBREX_WGMMA(128, "k32.f32." types, "%64", "%65, %66, adds, 1, 1", "r"(int{adds}), "l"(a), "l"(b));                \
  }
IMBREX_IN_BYTES(E4M3, E4M3, "e4m3.e4m3")
IMBREX_IN_BYTES(E5M2, E4M3, "e5m2.e4m3")
IMBREX_IN_BYTES(E4M3, E5M2, "e4m3.e5m2")

}  // namespace imbrex::tile::cuda
