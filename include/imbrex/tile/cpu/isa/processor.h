// What this processor and its system support. It compiles for any instruction set, so a target can be chosen by it.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "imbrex/tile/linux.h"

namespace imbrex::tile::cpu::isa {

struct Processor {
  bool avx2 = false, avx512 = false;  // Each says that the target of that name can run.
  bool avx_vnni = false, avx512_vnni = false, avx512_bf16 = false;
  bool amx_int8 = false, amx_bf16 = false;  // The system has to allow them too: see `may_use_tiles`.
  bool is_intel = false, is_zen3_or_later = false, is_apple = false, is_qualcomm = false;
  bool dotprod = false, i8mm = false, bf16 = false;  // These are Arm's.
  Index l2_bytes = 0;                                // This is one core's share, if it is known.
};

inline Processor detect_processor() {
  Processor found;
  found.l2_bytes = on_linux::l2_bytes();
#if defined(__x86_64__)
  struct Leaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    explicit Leaf(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx); }
  };
  const auto bit = [](unsigned bits, int number) { return (bits >> number & 1U) != 0; };
  const Leaf vendor(0), model(1), features(7);
  const unsigned more_features = features.eax >= 1 ? Leaf(7, 1).eax : 0;

  // The system must also save the registers. The compiler's own checks need a library that Windows may lack.
  unsigned saved = 0;  // NOLINT(misc-const-correctness): the instruction writes it
  if (bit(model.ecx, 27)) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const auto has_all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  found.avx2 = has_all(saved, 0x06) && bit(features.ebx, 5) && bit(model.ecx, 12);         // and FMA
  found.avx512 = found.avx2 && has_all(saved, 0xe0) && has_all(features.ebx, 0xc0030000);  // F, DQ, BW and VL
  found.avx_vnni = found.avx2 && bit(more_features, 4);
  found.avx512_vnni = found.avx512 && bit(features.ecx, 11);
  found.avx512_bf16 = found.avx512 && bit(more_features, 5);
  found.amx_int8 = bit(features.edx, 24) && bit(features.edx, 25);
  found.amx_bf16 = bit(features.edx, 24) && bit(features.edx, 22);
  if (found.l2_bytes == 0) found.l2_bytes = Index{Leaf(0x80000006).ecx >> 16} << 10;
  found.is_intel = vendor.ebx == signature_INTEL_ebx;
  found.is_zen3_or_later =
      vendor.ebx == signature_AMD_ebx && (model.eax >> 8 & 0xfU) + (model.eax >> 20 & 0xffU) >= 0x19;
#elif defined(__aarch64__) && defined(__linux__)
  found.dotprod = on_linux::has_capability(false, 20);  // HWCAP_ASIMDDP
  found.i8mm = on_linux::has_capability(true, 13);      // HWCAP2_I8MM, which older C libraries lack
  found.bf16 = on_linux::has_capability(true, 14);      // HWCAP2_BF16
  found.is_apple = on_linux::arm_implementer() == 0x61;
  found.is_qualcomm = on_linux::arm_implementer() == 0x51;
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto value_of = [](const char* name) {
    Index value = 0;  // a narrower number fills its low bytes
    std::size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
  };
  found.dotprod = value_of("hw.optional.arm.FEAT_DotProd") != 0;
  found.i8mm = value_of("hw.optional.arm.FEAT_I8MM") != 0;
  found.bf16 = value_of("hw.optional.arm.FEAT_BF16") != 0;
  found.is_apple = true;
  if (const Index sharers = value_of("hw.perflevel0.cpusperl2"); sharers > 0)
    found.l2_bytes = value_of("hw.perflevel0.l2cachesize") / sharers;
#endif
  return found;
}

inline const Processor& processor() {
  static const Processor found = detect_processor();
  return found;
}

// Linux keeps AMX's tiles from a process until it asks, since they make every signal's frame 8 KB larger.
inline bool may_use_tiles() {
  static const bool is_granted = on_linux::request_amx_tiles();
  return is_granted;
}

}  // namespace imbrex::tile::cpu::isa
