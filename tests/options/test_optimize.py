"""`optimize` changes a model's speed and nothing else."""

import contextlib
import copy
import io
import pickle
import pickletools
import threading

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
from imbrex import _later_pytorch, _torch_compat
from reference import gradients, native
from torch import nn, randn
from torch.utils.checkpoint import checkpoint


def calls_of(function, *args):
    with imbrex.profile() as profile:
        function(*args)
    return profile.native


def test_restore_leaves_no_trace():
    model = models.mlp()
    model[1].forward = own = lambda x: F.gelu(x) * 2
    before, x = [set(vars(module)) for module in model.modules()], randn(3, 12)
    expected = model(x)
    torch.testing.assert_close(imbrex.optimize(imbrex.optimize(model))(x), expected)
    assert imbrex.restore(model) is model
    assert [set(vars(module)) for module in model.modules()] == before
    assert model[1].forward is own
    assert not calls_of(model, x)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_optimised_and_independent(clone):
    model, x = imbrex.optimize(models.mlp()), randn(3, 12)
    twin, expected = clone(model), model(x)
    nn.init.zeros_(model[0].weight)
    with native("linear"):
        assert torch.equal(twin(x), expected)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_exception_switches_it_off(error):
    class Failing(nn.Module):
        def forward(self, x):
            raise error

    with pytest.raises(error):
        imbrex.optimize(nn.Sequential(nn.Sequential(Failing())))(randn(3))
    assert not calls_of(models.mlp(), randn(3, 12))
    assert calls_of(imbrex.optimize(models.mlp()), randn(3, 12))


def test_other_threads_are_not_affected():
    class Spawning(nn.Module):
        def forward(self, x):
            thread = threading.Thread(target=models.mlp(), args=(x,))
            thread.start()
            thread.join()

    assert not calls_of(imbrex.optimize(Spawning()), randn(3, 12))


class CheckpointsAFunction(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.inner, self.reentrant = nn.Linear(12, 12), nn.Sequential(models.mlp(), nn.Dropout()), reentrant

    def block(self, x):
        return self.inner(F.dropout(F.gelu(F.linear(x, self.first.weight))))

    def forward(self, x):
        if self.reentrant is None:
            return self.block(self.first(x))
        return checkpoint(self.block, self.first(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_is_recomputed_as_it_first_ran(reentrant):
    model, x = imbrex.optimize(CheckpointsAFunction(reentrant)), randn(6, 12)
    torch.manual_seed(1)
    with imbrex.profile() as profile:
        got = gradients(model, lambda m: m(x).square().sum())
    assert (profile.native["dropout"], profile.fallback["dropout"]) == (2, 0)
    torch.manual_seed(1)
    model.reentrant = None
    torch.testing.assert_close(got, gradients(model, lambda m: m(x).square().sum()))


def test_small_calls_are_left_to_stock_unless_forced(monkeypatch):
    monkeypatch.delenv("IMBREX_FORCE")
    with imbrex.profile() as profile:
        imbrex.optimize(nn.Linear(3, 3))(randn(2, 3))
        imbrex.optimize(nn.Linear(300, 300))(randn(200, 300))
    assert profile.native == profile.fallback == {"linear": 1}
    assert "stock is faster" in str(profile)


def test_other_convolutions_are_not_touched():
    with imbrex.profile() as profile:
        for options in (
            {"stride": 1},
            {"stride": 2, "padding": 1},
            {"stride": 2, "groups": 2},
            {"stride": 2, "dilation": 2},
        ):
            imbrex.optimize(nn.Conv2d(2, 4, 2, **options))(randn(1, 2, 8, 8))
    assert not profile.native + profile.fallback


def test_operators_keep_their_python_behaviour():
    class Reflected:
        def __radd__(self, other):
            return "reflected"

    class Arithmetic(nn.Module):
        def forward(self, x):
            return 2 * x + 1, x * True, x + 1j, x + Reflected() == "reflected", torch.add(x, x, out=torch.empty(3))

    x = randn(3)
    torch.testing.assert_close(imbrex.optimize(Arithmetic())(x), Arithmetic()(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(mode):
    model, x = models.mlp(), randn(9000, 12)
    expected = model(x)
    with mode(), native("linear", "layer_norm"):
        torch.testing.assert_close(imbrex.optimize(model)(x), expected)


def test_exported_and_traced_programs_do_not_need_imbrex():
    model, x = imbrex.optimize(models.mlp()), randn(3, 12)
    exported, traced = torch.export.export(model, (x,)), torch.fx.symbolic_trace(model)
    assert "imbrex" not in exported.graph_module.code
    torch.testing.assert_close([exported.module()(x), traced(x)], [model(x)] * 2)


def test_per_sample_gradients():
    def per_sample(model):
        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, x).square().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    model, x = models.mlp(), randn(4, 12)
    expected = per_sample(model)
    torch.testing.assert_close(per_sample(imbrex.optimize(model)), expected)


def test_only_modules_can_be_optimised():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        imbrex.optimize(lambda x: x)


def test_a_pickled_model_names_nothing_of_imbrex():
    model = imbrex.optimize(models.llama()[0], skip_padding=True, fuse_loss=True, precision="high")
    names = {argument for _, argument, _ in pickletools.genops(pickle.dumps(model)) if isinstance(argument, str)}
    assert [name for name in names if name.startswith("imbrex")] == []


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_later_pytorch_is_tried_out_first(is_broken, monkeypatch):
    monkeypatch.setattr(_torch_compat, "LAST_TESTED", (2, 0))
    monkeypatch.setattr(_later_pytorch, "why_unsuited", _later_pytorch.why_unsuited.__wrapped__)
    if is_broken:
        monkeypatch.setattr(nn.Module, _torch_compat.CALL_OVERRIDE, None)
    with pytest.warns(UserWarning, match="no call reached imbrex") if is_broken else contextlib.nullcontext():
        model = imbrex.optimize(models.mlp())
    assert ("_imbrex_options" in vars(model)) != is_broken
