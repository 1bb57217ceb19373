"""The steps that send a few tokens to their experts give exactly what stock's operators give."""

import imbrex
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from imbrex._dispatch.run import Run
from imbrex._runtime.target import host_traits
from torch import empty, empty_like, randn

pytestmark = pytest.mark.skipif(not host_traits().has_cpu_kernels, reason="only a CPU's own target has these steps")
run = Run(torch.float32)
INDICES = torch.tensor([0, 3])


def lists_of(numbers):
    """Every other element is left out, so that the lists have a stride."""
    return st.lists(numbers, max_size=80).map(lambda values: torch.tensor(values, dtype=torch.int64)[::2])


@given(lists_of(st.integers(-5, 5) | st.integers(-(2**63), 2**63 - 1)), st.integers(1, 9))
def test_sorting_dividing_and_converting(indices, divisor):
    values, order = empty_like(indices), empty_like(indices)
    run("sort_indices", input=indices, stable=False, out=values, order=order)
    assert values.equal(indices.sort().values)
    assert indices[order].equal(values)
    assert len(order.unique()) == len(order)
    run("sort_indices", input=indices, stable=True, out=values, order=order)
    run("floor_divide_indices", input=indices, divisor=divisor, out=(quotients := empty_like(indices)))
    run("indices_to_float", input=indices, out=(floats := empty(len(indices))))
    expected = [*indices.sort(stable=True), indices // divisor, indices.float()]
    torch.testing.assert_close([values, order, quotients, floats], expected, rtol=0, atol=0)


@given(st.integers(1, 300), st.integers(-9, 9), st.integers(1, 300))
def test_a_histogram_and_its_running_sums(bins, low, width):
    edges = torch.linspace(low, low + width, bins + 1)
    x = torch.cat([torch.arange(low - 2.0, low + width + 3), edges, randn(20) * width, torch.tensor([torch.nan])])
    run("histogram", input=x, low=low, high=low + width, out=(counts := empty(bins)))
    assert counts.equal(x.histc(bins, low, low + width))
    run("accumulate_counts", input=x[:-1], out=(sums := empty(len(x) - 1, dtype=torch.int32)))
    assert sums.equal(x[:-1].cumsum(0, dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("row", [(), (5,), (2, 3)])
def test_rows_by_their_indices(row, dtype):
    rows, indices = (randn(7, *row) * 9).to(dtype), torch.tensor([6, -7, 2, -1])
    run("index_rows", input=rows, indices=indices, out=(chosen := empty(4, *row, dtype=dtype)))
    assert chosen.equal(rows[indices])
    run("index_copy_rows", input=chosen[:2], indices=INDICES, out=(written := rows.clone()))
    assert written.equal(rows.index_copy(0, INDICES, chosen[:2]))


@pytest.mark.parametrize(
    ("operator", "arguments", "message"),
    [
        ("index_rows", {"input": empty(3, 2), "indices": INDICES, "out": empty(2, 2)}, "index 3 is out of bounds"),
        ("index_rows", {"input": empty(4, 2), "indices": INDICES, "out": empty(3, 2)}, "must have shape"),
        ("index_copy_rows", {"input": empty(2), "indices": -INDICES, "out": empty(9)}, "index -3 is out of bounds"),
        ("floor_divide_indices", {"input": INDICES, "divisor": 0, "out": INDICES}, "divisor must be positive"),
        ("histogram", {"input": empty(2).half(), "low": 0, "high": 1, "out": empty(2)}, "input must be float32"),
        ("indices_to_float", {"input": INDICES[None], "out": empty(2)}, "input must have shape"),
    ],
)
def test_wrong_arguments_are_refused(operator, arguments, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        run(operator, **arguments)


@pytest.mark.parametrize("kind", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_a_mixture_decodes_as_a_plan_that_routes_by_itself(kind, tracing_at_once):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 24, "head_dim": 8, "vocab_size": 99}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = hf.AutoConfig.for_model(kind, num_local_experts=16, initializer_range=0.2, **sizes, **counts)
    model, ids = hf.AutoModelForCausalLM.from_config(config).eval(), torch.randint(99, (3, 9))

    @torch.no_grad()
    def logits():
        kv_cache = model(ids[:, :4]).past_key_values
        return [model(token, past_key_values=kv_cache).logits for token in ids[:, 4:].split(1, 1)]

    expected = logits()
    imbrex.optimize(model, compile=True)
    with imbrex.profile() as profile:
        torch.testing.assert_close(logits(), expected, rtol=1e-4, atol=1e-4)
    assert "ran as a plan, which was cut by aten.topk" in str(profile)
    assert profile.native["grouped_mm"] == 6 * 2 * 2
    assert not any(f"aten.{name}" in str(profile) for name in ("sort", "histc", "cumsum", "index"))
