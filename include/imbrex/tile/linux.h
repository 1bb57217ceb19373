// Every call that only Linux has. On another system, each does nothing or says no.
#pragma once

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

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

// Or zero.
inline Index l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  return 0;
#endif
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
