"""A product with a very long K and a middling result is summed in runs of blocks, which its shape fixes."""

import torch
from imbrex import functional
from reference import native


def test_a_weights_gradient_over_many_tokens_is_right_on_any_number_of_threads():
    """The number of tokens leaves the last run of blocks short."""
    input, dout = torch.randn(19_200, 290), torch.randn(19_200, 300)
    weight, bias = torch.randn(300, 290, requires_grad=True), torch.randn(300, requires_grad=True)
    expected = dout.double().T @ input.double(), dout.double().sum(0)
    runs = []
    with native("linear"):
        out = functional.linear(input, weight, bias)
        for threads in 1, 2, 24:
            torch.set_num_threads(threads)
            runs.append(torch.autograd.grad(out, (weight, bias), dout, retain_graph=True))
    for got, exact in zip(runs[0], expected, strict=True):
        assert (got - exact).norm() < 1e-6 * exact.norm()
    torch.testing.assert_close(runs[1:], [runs[0]] * 2, rtol=0, atol=0)
