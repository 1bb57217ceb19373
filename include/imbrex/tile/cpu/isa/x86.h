// What AVX2 and AVX-512 ask of the processor at run time.
#pragma once

#include <cpuid.h>

#define IMBREX_CONVERTS_FLOAT16

namespace imbrex::tile::cpu::isa {

struct CpuId {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit CpuId(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx); }
};

inline bool has_avx_vnni() { return CpuId(7).eax >= 1 && (CpuId(7, 1).eax >> 4 & 1U) != 0; }
inline bool has_avx512_vnni() { return (CpuId(7).ecx >> 11 & 1U) != 0; }
inline bool has_avx512_bf16() { return CpuId(7).eax >= 1 && (CpuId(7, 1).eax >> 5 & 1U) != 0; }
inline bool is_intel() { return CpuId(0).ebx == signature_INTEL_ebx; }

inline bool is_zen3_or_later() {
  const unsigned signature = CpuId(1).eax;
  return CpuId(0).ebx == signature_AMD_ebx && (signature >> 8 & 0xfU) + (signature >> 20 & 0xffU) >= 0x19;
}

}  // namespace imbrex::tile::cpu::isa
