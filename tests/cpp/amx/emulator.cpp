// Decodes the instruction that trapped, and makes the checks for which hardware would fault.
#include "emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace amx {
namespace {

std::uint8_t configuration[64];

void require(bool condition, const char* what) {
  if (condition) return;
  static_cast<void>(std::fprintf(stderr, "AMX would fault: %s\n", what));
  std::abort();
}

Tile shape_of(int number) {
  const int row_bytes = configuration[16 + 2 * number] | configuration[17 + 2 * number] << 8;
  return {number, configuration[48 + number], static_cast<std::uint16_t>(row_bytes)};
}

Tile tile(int number) {
  require(configuration[0] == 1 && number < 8 && shape_of(number).rows > 0, "a tile is not configured");
  return shape_of(number);
}

void configure(const void* from) {
  std::memcpy(configuration, from, sizeof configuration);
  require(configuration[0] == 1, "an unknown palette");
  for (int i = 2; i < 64; ++i) require(i / 16 == 1 || i / 8 == 6 || configuration[i] == 0, "a reserved byte is set");
  for (int number = 0; number < 8; ++number) {
    const Tile shape = shape_of(number);
    require(shape.rows <= 16 && shape.row_bytes <= 64 && (shape.rows == 0) == (shape.row_bytes == 0), "a bad shape");
    if (shape.rows > 0) zero(shape);
  }
}

void multiply(void (*product)(Tile, Tile, Tile), Tile sums, Tile a, Tile b) {
  require(sums.number != a.number && sums.number != b.number && a.number != b.number, "a tile is used twice");
  require(sums.rows == a.rows && sums.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows, "shapes do not match");
  product(sums, a, b);
}

// All have a three-byte VEX prefix, an opcode and a ModRM byte.
struct Instruction {
  int code;  // the implied prefix, and the opcode
  int reg, rm, vvvv;
  greg_t address = 0, stride = 0;  // the base with its displacement, and the scaled index
  int length = 5;

  explicit Instruction(const greg_t* registers) {
    constexpr int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                             REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    constexpr int prefixes[] = {0, 0x66, 0xf3, 0xf2};
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(registers[REG_RIP]);  // NOLINT(performance-no-int-to-ptr)
    const bool is_thread_local = bytes[0] == 0x64;                                  // FS
    if (is_thread_local) ++bytes;
    require(bytes[0] == 0xc4 && (bytes[1] & 0x1f) == 2 && (bytes[2] & 0x84) == 0, "another illegal instruction");
    const int mode = bytes[4] >> 6, high_index = ~bytes[1] >> 3 & 8, high_base = ~bytes[1] >> 2 & 8;
    code = prefixes[bytes[2] & 3] << 8 | bytes[3];
    reg = bytes[4] >> 3 & 7, rm = bytes[4] & 7, vvvv = ~bytes[2] >> 3 & 15;
    if (mode == 3) return;

    int base = rm;
    if (rm == 4) {
      const int sib = bytes[length++], index = (sib >> 3 & 7) | high_index;
      base = sib & 7;
      if (index != 4) stride = registers[names[index]] * (1 << (sib >> 6));
    }
    const bool has_base = mode != 0 || base != 5;
    if (has_base) address = registers[names[base | high_base]];
    if (mode == 1) address += static_cast<std::int8_t>(bytes[length++]);
    if (mode == 2 || !has_base) {
      std::int32_t displacement = 0;
      std::memcpy(&displacement, bytes + length, 4);
      address += displacement, length += 4;
    }
    if (mode == 0 && rm == 5) address += registers[REG_RIP] + length;
    if (is_thread_local) address += reinterpret_cast<greg_t>(__builtin_thread_pointer()), ++length;
  }
};

void run(const Instruction& it) {
  const auto at = [](greg_t address) { return reinterpret_cast<void*>(address); };  // NOLINT(performance-no-int-to-ptr)
  switch (it.code) {
    case 0x49:  // tilerelease, or ldtilecfg
      return it.address == 0 ? std::fill(configuration, configuration + 64, 0) : configure(at(it.address + it.stride));
    case 0x6649:  // sttilecfg
      return static_cast<void>(std::memcpy(at(it.address + it.stride), configuration, sizeof configuration));
    case 0xf249: return zero(tile(it.reg));
    case 0x664b:  // tileloaddt1 differs from tileloadd only in a hint to the caches
    case 0xf24b: return load(tile(it.reg), at(it.address), it.stride);
    case 0xf34b: return store(tile(it.reg), at(it.address), it.stride);
    case 0xf25e: return multiply(tdpbssd, tile(it.reg), tile(it.rm), tile(it.vvvv));
    case 0xf35c: return multiply(tdpbf16ps, tile(it.reg), tile(it.rm), tile(it.vvvv));
    default: require(false, "an instruction that is not emulated");
  }
}

}  // namespace

void start_emulating() {
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = [](int /*signal*/, siginfo_t* /*info*/, void* context) {
    greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
    const Instruction instruction(registers);
    run(instruction);
    registers[REG_RIP] += instruction.length;
  };
  require(sigaction(SIGILL, &action, nullptr) == 0, "no handler");
}

}  // namespace amx
