// Every micro-kernel of one instruction set that can run here, whether or not it would be chosen.
#include <gtest/gtest.h>

#include <fstream>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "imbrex/runtime.h"
#include "imbrex/tile/cpu/gemm/narrow.h"
#include "packed_panels.h"

#ifdef IMBREX_EMULATES_AMX
#include "amx/emulator.h"
#include "imbrex/tile/cpu/isa/amx.h"
#endif

namespace imbrex::tile::cpu {
namespace {

struct Sizes {
  Index rows, columns, size_k;
  bool a_is_transposed, b_is_transposed;
};

// Whatever packing leaves unwritten is NaN as a float, and far from zero as bytes.
class DirtyWorkspace final : public Workspace {
 public:
  void* take(std::size_t bytes) override {
    auto* words = static_cast<std::uint32_t*>(clean_.take(bytes));
    std::fill_n(words, bytes / 4, 0x7fc07fc0U);
    return words;
  }
  void give_back() noexcept override { clean_.give_back(); }

 private:
  HostWorkspace clean_;
};

// C = A B + bias, for numbers that bfloat16 holds.
class RandomProduct {
 public:
  explicit RandomProduct(Sizes sizes) : sizes_(sizes) {
    std::mt19937 generator(sizes.size_k);
    std::normal_distribution<float> normal;
    const auto draw = [&](Index count) {
      std::vector<float> values(count);
      for (float& value : values) value = from_bits(to_bits(Floats(normal(generator))) & 0xffff0000U).raw[0];
      return values;
    };
    a_ = draw(sizes.rows * sizes.size_k), b_ = draw(sizes.size_k * sizes.columns), bias_ = draw(sizes.columns);
  }

  std::vector<double> exact() const {
    const auto [rows, columns, size_k, a_is_transposed, b_is_transposed] = sizes_;
    std::vector<double> c(rows * columns);
    for (Index i = 0; i < rows * columns; ++i) {
      const Index row = i / columns, column = i % columns;
      c[i] = bias_[column];
      for (Index k = 0; k < size_k; ++k) {
        c[i] += double{a_[a_is_transposed ? k * rows + row : row * size_k + k]} *
                b_[b_is_transposed ? column * size_k + k : k * columns + column];
      }
    }
    return c;
  }

  std::vector<double> by(const MicroKernel& kernel) {
    const auto [rows, columns, size_k, a_is_transposed, b_is_transposed] = sizes_;
    const auto view = [](std::vector<float>& values, Index row_stride, Index column_stride) {
      View matrix{values.data()};
      matrix.strides[row_axis] = row_stride, matrix.strides[column_axis] = column_stride;
      return matrix;
    };
    std::vector<float> c(rows * columns, std::nanf(""));
    GemmWork work;
    work.result.shape.sizes[row_axis] = rows, work.result.shape.sizes[column_axis] = columns, work.size_k = size_k;
    work.a = a_is_transposed ? view(a_, 1, rows) : view(a_, size_k, 1);
    work.b = b_is_transposed ? view(b_, 1, size_k) : view(b_, columns, 1);
    work.bias_or_c = view(bias_, 0, 1), work.result.operands[0] = view(c, columns, 1);

    DirtyWorkspace workspace;
    const Context context{&workspace, {}};
    const Epilogue epilogue(nullptr, work.result);
    NarrowGemm gemm(context, epilogue, work);
    double in_float = 0;
    if (kernel.format == NumberFormat::int8) in_float = gemm.in_int8(kernel);
    if (kernel.format == NumberFormat::int16) in_float = gemm.in_int16(kernel);
    if (kernel.format == NumberFormat::bfloat16) gemm.in_bfloat16(kernel);
    EXPECT_EQ(in_float, 0);
    return {c.begin(), c.end()};
  }

 private:
  Sizes sizes_;
  std::vector<float> a_, b_, bias_;
};

// The largest, in usual sizes of an element.
double difference(const std::vector<double>& ours, const std::vector<double>& theirs, Index size_k) {
  double largest = 0;
  for (std::size_t i = 0; i < ours.size(); ++i)
    largest = std::isnan(ours[i]) ? HUGE_VAL : std::max(largest, std::abs(ours[i] - theirs[i]));
  return largest / std::sqrt(static_cast<double>(size_k));
}

void check(const MicroKernel& kernel) {
  SCOPED_TRACE(kernel.name);
  std::cout << "checking " << kernel.name << '\n';
  DirtyWorkspace workspace;
  EXPECT_TRUE(passes_self_test({&workspace, {}}, kernel));
  RecordChecks(kernel).run();

  // Six standard deviations of rounding to int8 or to int16, and some dozens of float's last places.
  const bool is_int8 = kernel.format == NumberFormat::int8;
  const double allowed = is_int8 ? 6 * 1e-2 : kernel.format == NumberFormat::int16 ? 6 * 1.4e-4 : 1e-5;
  const Index rows = kernel.a.panel_lines, columns = kernel.b.panel_lines;
  for (const Sizes sizes :
       {Sizes{2 * rows + 3, 2 * columns + 5, 333, false, true}, Sizes{rows + 1, 2 * columns - 1, 1031, true, false},
        Sizes{rows, columns, scale_k, true, true}, Sizes{rows - 1, 200, 65, false, false},
        Sizes{50, columns, 65, true, true}}) {
    SCOPED_TRACE(sizes.size_k);
    RandomProduct product(sizes);
    const std::vector<double> ours = product.by(kernel);
    EXPECT_LT(difference(ours, product.exact(), sizes.size_k), allowed);
    if (is_int8) {  // every unit rounds alike, and its integers are exact
      EXPECT_LT(difference(ours, product.by(micro_kernels.back()), sizes.size_k), 2e-6);
    }
  }
}

TEST(MicroKernels, EachAgreesWithFloat64) {
  for (const MicroKernel& kernel : micro_kernels) {
    if (kernel.is_supported()) check(kernel);
  }
}

// Linux's names, between spaces. Under an emulator /proc/cpuinfo is the host's, so a variable gives them.
std::string processor_flags() {
  if (const char* given = std::getenv("IMBREX_TEST_CPU_FLAGS"))  // NOLINT(concurrency-mt-unsafe)
    return " " + std::string(given) + " ";
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.rfind("flags", 0) == 0 || line.rfind("Features", 0) == 0) return line + " ";
  }
  return "";
}

TEST(MicroKernels, AreSupportedWhereTheSystemListsTheirInstructions) {
  const std::string flags = processor_flags();
  if (flags.empty()) GTEST_SKIP() << "there is no /proc/cpuinfo";
  const std::map<std::string, std::string> needs = {
#if defined(IMBREX_WIDE_SHAPES)
      {"emulated int16", ""},
      {"emulated bfloat16", ""},
#elif defined(__AVX512F__)
      {"AMX int8", "amx_int8"},
      {"AMX bf16", "amx_bf16"},
      {"AVX-512 VNNI int8", "avx512_vnni"},
      {"AVX-512 VNNI int16", "avx512_vnni"},
      {"AVX-512 BF16", "avx512_bf16"},
#elif defined(__AVX2__)
      {"AVX-VNNI int8", "avx_vnni"},
      {"AVX-VNNI int16", "avx_vnni"},
      {"AVX2 int16", ""},
      {"AVX2 int8", ""},
#elif defined(IMBREX_NEON)
      {"SMMLA int8", "i8mm"},
      {"SDOT int8", "asimddp"},
      {"BFMMLA bf16", "bf16"},
#endif
      {"emulated int8", ""}};
  ASSERT_EQ(needs.size(), micro_kernels.size());
  for (const MicroKernel& kernel : micro_kernels) {
    const std::string& flag = needs.at(kernel.name);
    if (flag.empty() || flags.find(" " + flag + " ") != std::string::npos) {
      EXPECT_TRUE(kernel.is_supported()) << kernel.name;
    }
  }
}

TEST(MicroKernels, TheSelfTestFindsAWrongProduct) {
  MicroKernel broken = micro_kernels.back();
  broken.multiply = [](const PanelProduct& product, Prefetcher& prefetcher) {
    PanelProduct first_block = product;
    first_block.size_k = std::min(product.size_k, product.block_k);
    micro_kernels.back().multiply(first_block, prefetcher);
  };
  DirtyWorkspace workspace;
  EXPECT_FALSE(passes_self_test({&workspace, {}}, broken));
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX-512 VNNI has AVX-VNNI's operations on the same registers, in another encoding.
struct EvexQuads : isa::VnniQuads {
  static void accumulate(isa::Bits& sum, isa::Bits a, isa::Bits b) {
    asm volatile("%{evex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
};

struct EvexPairs : isa::Vnni {
  static void accumulate(isa::Bits& sum, isa::Bits a, isa::Bits b) {
    asm volatile("%{evex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
};

TEST(MicroKernels, AvxVnniAgreesWithFloat64InItsEvexEncoding) {
  if (!isa::processor().avx512_vnni) GTEST_SKIP() << "there is no AVX-512 VNNI";
  check(int8_record<EvexQuads>());
  check(pair_record<EvexPairs, NumberFormat::int16>());
}
#endif

#ifdef IMBREX_EMULATES_AMX
class AmxTiles : public testing::Test {
  void SetUp() override {
    if (!isa::processor().amx_int8) return amx::start_emulating();
    if (!isa::may_use_tiles()) GTEST_SKIP() << "the system does not allow AMX";
  }
};

TEST_F(AmxTiles, AgreeWithFloat64) {
  check(AmxInt8::record());
  check(AmxBFloat16::record());
}

TEST_F(AmxTiles, AreLeftAsAnotherLibraryConfiguredThem) {
  const auto leaves = [](const isa::TileConfiguration& expected) {
    RandomProduct({32, 32, 64, false, false}).by(AmxInt8::record());
    isa::TileConfiguration found{};
    asm volatile("sttilecfg %0" : "=m"(found));
    return std::memcmp(&found, &expected, sizeof found) == 0;
  };
  const isa::TileConfiguration theirs{1, 0, {}, {32, 8, 32}, {5, 5, 2}};
  asm volatile("ldtilecfg %0" : : "m"(theirs));
  EXPECT_TRUE(leaves(theirs));
  asm volatile("tilerelease");
  EXPECT_TRUE(leaves({}));
}
#endif

}  // namespace
}  // namespace imbrex::tile::cpu
