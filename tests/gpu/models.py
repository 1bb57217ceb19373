"""Whole steps: the ways to switch imbrex on, streams and graphs, and what a user gets by default."""

import copy
import os
from functools import partial, reduce
from unittest import mock

import imbrex
import torch
from imbrex import functional
from imbrex._runtime.gpu import self_test
from operators import no_fallbacks
from torch import nn


def compile_forward(model):
    layers = list(model)
    model.forward = torch.compile(lambda x: reduce(lambda y, layer: layer(y), layers, x), backend="imbrex")


def a_model_trains_as_stock_does(prepare, device):
    layers = (
        nn.Embedding(50, 64),
        nn.Linear(64, 128),
        nn.GELU(),
        nn.Linear(128, 64),
        nn.LayerNorm(64),
        nn.Linear(64, 50),
    )
    stock, ids = nn.Sequential(*layers).to(device), torch.randint(50, (70,), device=device)
    ours = copy.deepcopy(stock)
    prepare(ours)

    def losses(model, adamw):
        optimizer = adamw(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids), ids)
            loss.backward()
            optimizer.step()
            yield loss.item()

    with no_fallbacks():
        curve = list(losses(ours, imbrex.optim.AdamW))
    torch.testing.assert_close(curve, list(losses(stock, torch.optim.AdamW)), rtol=1e-4, atol=0)


def _step(x, weight, ids, p):
    hidden = functional.layer_norm(x + functional.embedding(ids, weight), x.shape[-1:])
    hidden = functional.dropout(functional.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=p), p)
    return torch.autograd.grad(functional.linear_cross_entropy(hidden, weight, ids), weight)[0]


def _step_inputs(device):
    weight = torch.randn(50, 64, device=device, requires_grad=True)
    return torch.randn(70, 64, device=device), weight, torch.randint(50, (70,), device=device)


def results_repeat(device):
    inputs = _step_inputs(device)
    with no_fallbacks():
        assert torch.equal(_step(*inputs, 0), _step(*inputs, 0))


def it_follows_the_stream_and_never_waits(device):
    x, weight, ids = _step_inputs(device)
    expected, late, stream = _step(x, weight, ids, 0), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)
        got = _step(late.copy_(x), weight.detach().requires_grad_(), ids, 0)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(got, expected)


def a_cuda_graph_draws_new_masks(device):
    x, weight, ids = _step_inputs(device)
    expected, graph = _step(2 * x, weight, ids, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plain, dropped = (_step(x, weight.detach().requires_grad_(), ids, p) for p in (0, 0.5))
    x *= 2
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert torch.equal(plain, expected)
    assert not torch.equal(first, dropped)


def a_llama_agrees_with_stock(device, autocasts, is_forced):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 136, "num_attention_heads": 2, "num_key_value_heads": 1}
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes))
    ours, ids = imbrex.optimize(copy.deepcopy(stock.to(device))), torch.randint(99, (2, 20), device=device)
    mask = torch.arange(20, device=device) < torch.tensor([[20], [13]], device=device)

    def gradient(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocasts):
            loss = model(ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    with mock.patch.dict(os.environ, IMBREX_FORCE=str(int(is_forced))), imbrex.profile() as profile:
        got = gradient(ours)
    expected = gradient(stock)
    assert (got - expected).norm() <= (0.03 if autocasts else 1e-4) * expected.norm()
    assert {"linear", "scaled_dot_product_attention"} <= set(profile.native) if is_forced else not profile.native, (
        profile
    )


def the_self_test_passes(device):
    with mock.patch.object(self_test, "is_skipped", False):
        assert self_test.gpu_unsupported_reason(device, "gemm", torch.float16) == ""


def cases(device):
    yield "self-test", partial(the_self_test_passes, device)
    if self_test.architecture(device) < 80:
        return
    yield "optimize", partial(a_model_trains_as_stock_does, imbrex.optimize, device)
    yield "repeats", partial(results_repeat, device)
    yield "Llama at default routing", partial(a_llama_agrees_with_stock, device, False, False)
    yield "Llama under autocast", partial(a_llama_agrees_with_stock, device, True, True)
    if device.type == "cuda":
        yield "stream", partial(it_follows_the_stream_and_never_waits, device)
        yield "graph", partial(a_cuda_graph_draws_new_masks, device)
    yield "compile", partial(a_model_trains_as_stock_does, compile_forward, device)
