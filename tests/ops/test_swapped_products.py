"""A layer on some dozens of rows reads its weight in place, and has the bits of the same rows in a large batch."""

import pytest
import torch
from reference import native


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(8))
def test_a_short_input_has_the_bits_of_a_long_one(seed, dtype):
    torch.manual_seed(seed)
    rows, features, outputs = (int(torch.randint(*bounds, ())) for bounds in [(17, 129), (1, 900), (96, 260)])
    input = torch.randn(150, features + seed)[:, :features]
    weight, bias = torch.randn(outputs, features + 3).to(dtype)[:, 3:], torch.randn(outputs) if seed % 2 else None

    def layer(input):
        return torch.ops.imbrex.linear(input, weight, bias, "highest")

    with native("linear"):
        long = layer(input)
        for threads in 1, 2:
            torch.set_num_threads(threads)
            assert torch.equal(layer(input[:rows]), long[:rows])
    exact = input.double() @ weight.double().T + (0 if bias is None else bias)
    assert (long - exact).norm() < 1e-6 * exact.norm()
