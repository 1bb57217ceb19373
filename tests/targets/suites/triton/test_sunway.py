"""These run with IMBREX_TARGET=sim-sunway, which tests/targets/test_other_targets.py sees to."""

import imbrex
import pytest
import torch
import triton
import triton.language as tl
from imbrex._runtime.native import native


@triton.jit
def doubles(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)


def test_time_is_modelled():
    def seconds(x):
        start = native.modelled_seconds()
        doubles[(len(x) // 1024,)](x, len(x), 1024)
        return native.modelled_seconds() - start

    assert 0 < 2 * seconds(torch.ones(1 << 19)) < seconds(torch.ones(1 << 21))


def test_an_autotuner_passes_over_blocks_that_do_not_fit_ldm():
    x = torch.ones(100, dtype=torch.int64)
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (1 << 16, 128)], [], restore_value=["x"])(
        doubles
    )
    tuned[(1,)](x, 100)
    assert (tuned.best_config.kwargs, x.unique().tolist()) == ({"BLOCK": 128}, [2])


def test_what_dma_cannot_move():
    with pytest.raises(imbrex.CompileError, match=r"test_sunway.py:\d+: .* bf16 on Sunway"):
        doubles[(1,)](torch.ones(8).bfloat16(), 8, 8)
