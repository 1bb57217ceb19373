"""A layer on some dozens of rows reads its weight in place, and has the bits of the same rows in a large batch."""

import pytest
import torch
from imbrex._ops.linear import linear
from imbrex._ops.quantized import frozen_linear
from imbrex._ops.quantized_format import stock_dequantize, to_blocks
from reference import native


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
@pytest.mark.parametrize("seed", range(8))
def test_a_short_input_has_the_bits_of_a_long_one(seed, bits):
    torch.manual_seed(seed)
    rows, features, outputs = (int(torch.randint(*bounds, ())) for bounds in [(17, 129), (1, 900), (96, 260)])
    input = torch.randn(150, features + seed)[:, :features]
    weight = torch.randn(outputs, features + 3).to(torch.bfloat16 if bits == 16 else torch.float32)[:, 3:]
    bias = torch.randn(outputs) if seed % 2 else None
    blocks = to_blocks(weight, bits) if bits <= 8 else None
    weight = weight if blocks is None else stock_dequantize(blocks, features)

    def layer(input):
        if blocks is not None:
            return frozen_linear(input, blocks, bias, torch.float32, "highest")
        return linear(input, weight, bias, "highest")

    with native("linear"):
        long = layer(input)
        for threads in 1, 2:
            torch.set_num_threads(threads)
            assert torch.equal(layer(input[:rows]), long[:rows])
    exact = input.double() @ weight.double().T + (0 if bias is None else bias)
    assert (long - exact).norm() < 1e-6 * exact.norm()
