// Every kernel for bytes that this processor has, on the values that come nearest to overflowing its sums.
#include <gtest/gtest.h>

#include <random>

#include "imbrex/runtime.h"
#include "imbrex/tile/cpu/gemm/byte_weight.h"

namespace imbrex::tile::cpu {
namespace {

constexpr Index rows = 5, outputs = 5 * width + 3, blocks = 3, size_k = blocks * byte_block,
                c_stride = Index{6} * width;

struct Operands {
  std::vector<float> x = std::vector<float>(rows * size_k), weight = std::vector<float>(outputs * size_k);
};

// The operands are Gaussian, or all have the largest size. Some weights repeat a row of the input, or its negative, so
// that all their products have one sign, rotated or not.
Operands operands_with(const std::string& values) {
  std::mt19937 generator{1};  // NOLINT(cert-msc32-c, cert-msc51-cpp): a failure must repeat
  std::normal_distribution<float> normal;
  const auto next = [&] {
    const float value = normal(generator);
    return values == "gaussian" ? value : values == "signs" ? std::copysign(1.F, value) : 1.F;
  };
  Operands operands;
  std::generate(operands.x.begin(), operands.x.end(), next);
  std::generate(operands.weight.begin(), operands.weight.end(), next);
  for (Index i = 0; i < rows * size_k; ++i) {
    operands.weight[i] = operands.x[i];
    operands.weight[rows * size_k + i] = -operands.x[i];
  }
  return operands;
}

class ByteKernels : public testing::Test {
 protected:
  std::vector<float> multiply(const ByteKernel& kernel, const std::vector<float>& x, const FewRowsLayer& layer,
                              Index passes, bool has_panels) {
    Temporaries temporaries(context);
    ByteWeight stored(kernel, layer, size_k);
    stored.prepare(context, temporaries, has_panels);
    void* const room = temporaries.take<char>(BytePanels::bytes(ceil_div(outputs, width) * blocks));
    const ByteWeight weight =
        has_panels && layer.is_quantized() ? stored.unpacked({0, outputs}, room, /*is_filled=*/false) : stored;
    const InputBytes input{temporaries.take<InputBlock>(passes * rows * blocks), rows, passes, blocks};
    round_input(kernel.unit, weight.bytes(), x.data(), {0, rows}, input);
    std::vector<float> c(rows * c_stride), results;
    weight.multiply(input, {0, outputs}, temporaries.take<float>(passes * rows * c_stride), {c.data(), c_stride, 1},
                    layer.out);
    for (Index i = 0; i < rows * outputs; ++i) results.push_back(c[i / outputs * c_stride + i % outputs]);
    return results;
  }

  // Returns the largest error, as a share of the product of the two norms.
  static double worst_error(const std::vector<float>& results, const Operands& operands) {
    double worst = 0;
    for (Index i = 0; i < rows * outputs; ++i) {
      double exact = 0, x_squares = 0, weight_squares = 0;
      for (Index k = 0; k < size_k; ++k) {
        const double x = operands.x[i / outputs * size_k + k], weight = operands.weight[i % outputs * size_k + k];
        exact += x * weight, x_squares += x * x, weight_squares += weight * weight;
      }
      const double error = std::abs(results[i] - exact) / std::sqrt(x_squares * weight_squares);
      worst = error <= worst || std::isnan(worst) ? worst : error;
    }
    return worst;
  }

  template <class Check>
  static void for_each_case(Check check) {
    for (const ByteKernel& kernel : byte_kernels) {
      for (const char* values : {"gaussian", "signs", "ones"}) {
        SCOPED_TRACE(std::string(kernel.name) + " on " + values);
        if (kernel.is_supported()) check(kernel, operands_with(values));
      }
    }
  }

  HostWorkspace workspace;
  Context context{&workspace, {}};
};

TEST_F(ByteKernels, PassTheirSelfTest) {
  for (const ByteKernel& kernel : byte_kernels) EXPECT_TRUE(!kernel.is_supported() || passes_self_test(kernel));
}

TEST_F(ByteKernels, RoundAFloatWeightAlikeHoweverItIsRead) {
  for_each_case([&](const ByteKernel& kernel, Operands operands) {
    std::vector<float> transposed(outputs * size_k);
    for (Index i = 0; i < outputs * size_k; ++i) transposed[i % size_k * outputs + i / size_k] = operands.weight[i];
    const FewRowsLayer by_outputs{outputs, {}, {operands.weight.data(), 1, size_k}};
    const FewRowsLayer by_inputs{outputs, {}, {transposed.data(), outputs, 1}};
    for (const Index passes : {1, 2}) {
      const std::vector<float> results = multiply(kernel, operands.x, by_outputs, passes, false);
      EXPECT_LT(worst_error(results, operands), 1.5e-2);  // Two roundings add up where the operands are alike.
      EXPECT_EQ(multiply(kernel, operands.x, by_outputs, passes, true), results);
      EXPECT_EQ(multiply(kernel, operands.x, by_inputs, passes, false), results);
      EXPECT_EQ(multiply(kernel, operands.x, by_inputs, passes, true), results);
    }
  });
}

TEST_F(ByteKernels, ReadQuantisedWeightsInPlace) {
  for_each_case([&](const ByteKernel& kernel, const Operands& operands) {
    for (const int bits : {8, 4}) {
      std::vector<std::uint8_t> codes(outputs * blocks * QuantizedMatrix::block_bytes(bits));
      const FewRowsLayer layer{outputs, {}, {}, {codes.data(), outputs, blocks, bits}};
      Operands decoded = operands;
      quantize(context, operands.weight.data(), layer.quantized);
      dequantize(context, {layer.quantized, nullptr, outputs, size_k, {decoded.weight.data(), size_k, 1}});
      EXPECT_LT(worst_error(multiply(kernel, operands.x, layer, 1, false), decoded), bits == 8 ? 1e-2 : 1.5e-2);
      EXPECT_EQ(multiply(kernel, operands.x, layer, 1, true), multiply(kernel, operands.x, layer, 1, false));
      if (bits == 4) continue;
      EXPECT_LT(worst_error(multiply(kernel, operands.x, layer, 2, false), decoded), 1e-4);
    }
  });
}

TEST_F(ByteKernels, ReadPairedCodesInEitherOrder) {
  CodeTable table{0, {}, false, false, {}, 0.25F};
  for (int code = 0; code < 16; ++code) {
    table.bytes[code] = 17 * code;
    table.levels[code] = static_cast<float>(17 * code - 128) * table.byte_unit;
  }
  std::vector<std::uint8_t> codes(outputs * blocks * QuantizedMatrix::paired_block_bytes);
  for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = i < 100 ? 255 : i * i % 251;
  std::vector<float> scales(ceil_div(outputs * blocks, 2));
  for (std::size_t i = 0; i < scales.size(); ++i) scales[i] = static_cast<float>(i % 7 + 1);
  const FewRowsLayer layer{outputs, {}, {}, {codes.data(), outputs, blocks, 4, &table, scales.data(), 1}};
  for_each_case([&](const ByteKernel& kernel, Operands operands) {
    for (const bool has_first_code_high : {false, true}) {
      table.has_first_code_high = has_first_code_high;
      dequantize(context, {layer.quantized, nullptr, outputs, size_k, {operands.weight.data(), size_k, 1}});
      EXPECT_LT(worst_error(multiply(kernel, operands.x, layer, 2, false), operands), 1e-4);
      EXPECT_EQ(multiply(kernel, operands.x, layer, 1, true), multiply(kernel, operands.x, layer, 1, false));
    }
  });
}

TEST_F(ByteKernels, StandForTheLevelsOfFourBitCodes) {
  for (int code = -8; code < 8; ++code) {
    const float level = FourBits::level(static_cast<float>(code), 1.F).raw[0];
    const float byte = static_cast<float>(four_bit_bytes[code + 8]) - zero_of(WeightBytes::four_bits);
    EXPECT_NEAR(byte * four_bit_unit, level, 0.08) << code;
  }
}

}  // namespace
}  // namespace imbrex::tile::cpu
