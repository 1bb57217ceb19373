"""Sizes that reach each path of the Sunway schedules, and the model's figures. No clock is involved."""

import json

import imbrex
import pytest
import torch
from imbrex import functional
from imbrex._cli import main
from imbrex._cli.bench import modelled
from imbrex._runtime.native import native
from reference import ATTENTION, assert_operator, both_ways
from torch import randn


@pytest.fixture(autouse=True)
def _whole_chip():
    yield
    native.set_model(6, True, [])


@pytest.mark.parametrize("by_columns", [0, 1, 2, 3])
def test_summa_over_several_ragged_blocks_and_steps(by_columns):
    a, b = randn(590, 300), randn(300, 1050)
    native.set_model(1 + by_columns, by_columns != 1, [])
    assert_operator("matmul", a.T.contiguous().T if by_columns % 2 else a, b.T.contiguous().T if by_columns // 2 else b)


def test_bias_gradients_over_several_blocks():
    assert_operator("linear", randn(300, 1100), randn(560, 1100), randn(560))
    assert_operator("linear", randn(300, 1100), randn(1100, 560).T, randn(560))


def test_small_batched_products():
    assert_operator("matmul", randn(70, 150, 40), randn(70, 40, 140))


@pytest.mark.parametrize("double_buffers", [True, False])
def test_rows_longer_than_ldm(double_buffers):
    native.set_model(1, double_buffers, [])
    assert_operator("layer_norm", randn(19, 9001), (9001,), randn(9001), randn(9001))
    assert_operator("cross_entropy", randn(70, 60001), torch.randint(60001, (70,)))
    assert_operator("embedding", torch.tensor([1, 0, 1, 1]), randn(3, 60001))


def test_the_widest_resident_rows_and_heads_fit():
    for columns in range(2200, 6400, 100):
        assert_operator("layer_norm", randn(2, columns), (columns,), randn(columns), randn(columns))
    for size, value_size in (256, 256), (255, 1), (130, 190):
        assert_operator(ATTENTION, randn(1, 40, size), randn(1, 40, size), randn(1, 40, value_size), randn(40, 40))


def test_attention_with_many_lanes():
    assert_operator(ATTENTION, *randn(3, 400, 100, 16), is_causal=True)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("linear", (randn(700, 300), randn(90, 300), randn(90))),
        ("layer_norm", (randn(4000, 40), (40,), randn(40))),
        (ATTENTION, randn(3, 30, 90, 8)),
    ],
)
def test_results_have_the_same_bits_on_any_number_of_groups(name, args):
    results = []
    for groups in 1, 4, 6:
        native.set_model(groups, True, [])
        results.append(both_ways(getattr(functional, name), args))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_what_the_chip_has_no_kernel_for_goes_to_stock():
    with imbrex.profile() as profile:
        functional.add(randn(4), randn(4).bfloat16())
        functional.scaled_dot_product_attention(*randn(3, 1, 4, 264))
    assert profile.fallback == {"add": 1, ATTENTION: 1}
    assert "modelled" in str(profile)


@pytest.mark.parametrize(
    "operator", [one for one in modelled.operators(2048) if one.is_headline], ids=lambda one: one.name
)
def test_the_modelled_share_of_peak_or_bandwidth(operator):
    share = operator.share()
    assert (0.9 if operator.flops else 0.85) <= share <= 1
    assert operator.share(double_buffers=False) < share


def test_the_benchmark_says_that_it_is_modelled(tmp_path, capsys):
    assert main(["bench", "--quick", "--json", str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert "modelled" in capsys.readouterr().out
    assert report["modelled"]
    assert report["results"]["add 2048x1024"]["scaling"]["6"] > 4
    assert report["vit_block_seconds"]["linear (backward)"] > 0
