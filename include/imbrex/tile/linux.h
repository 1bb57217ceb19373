// Every call that only Linux has. On another system, each does nothing or says no.
#pragma once

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <array>
#include <cstdio>
#include <cstdlib>

#include "imbrex/tile/base.h"

namespace imbrex::tile::on_linux {

// Bits of the kernel's two words of hardware capabilities.
inline bool has_capability([[maybe_unused]] bool in_second_word, [[maybe_unused]] int bit) {
#ifdef __linux__
  return (getauxval(in_second_word ? AT_HWCAP2 : AT_HWCAP) >> bit & 1U) != 0;
#else
  return false;
#endif
}

// Returns the first line of a file that describes the first processor, or nothing if there is no such file.
inline std::array<char, 512> cpu_property(const char* name) {
  std::array<char, 512> text{};
  std::snprintf(text.data(), text.size(), "/sys/devices/system/cpu/cpu0/%s", name);  // NOLINT(cert-err33-c): it fits
  std::FILE* file = std::fopen(text.data(), "r");
  if (file == nullptr || std::fgets(text.data(), text.size(), file) == nullptr) text = {};
  if (file != nullptr) std::fclose(file);  // NOLINT(cert-err33-c): it was only read
  return text;
}

// Counts the processors in a property that is a mask in hexadecimal.
inline Index cpu_count(const char* name) {
  Index count = 0;
  for (const char digit : cpu_property(name)) {
    const char text[] = {digit, 0};
    count += __builtin_popcountl(std::strtoul(text, nullptr, 16));
  }
  return count;
}

// Returns one core's share of the L2 cache, or zero if that is unknown. The third cache is L2, after the two of L1.
inline Index l2_bytes() {
  const Index kilobytes = std::strtol(cpu_property("cache/index2/size").data(), nullptr, 10);
  const Index sharers = cpu_count("cache/index2/shared_cpu_map"), threads = cpu_count("topology/thread_siblings");
  return sharers > 0 ? kilobytes * 1024 * threads / sharers : 0;
}

// Returns the code of the company that designed an Arm core, or zero.
inline unsigned long arm_implementer() {
  return std::strtoul(cpu_property("regs/identification/midr_el1").data(), nullptr, 16) >> 24 & 0xffU;
}

// The permission holds for all threads, and after a fork.
inline bool request_amx_tiles() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr long request_permission = 0x1023, tile_data = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}

inline void advise_huge_pages([[maybe_unused]] void* first_page, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  madvise(first_page, bytes, MADV_HUGEPAGE);
#endif
}

inline void page_out([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_PAGEOUT
  const std::size_t before = reinterpret_cast<std::uintptr_t>(memory) % sysconf(_SC_PAGESIZE);
  madvise(static_cast<char*>(memory) - before, before + bytes, MADV_PAGEOUT);
#endif
}

}  // namespace imbrex::tile::on_linux
