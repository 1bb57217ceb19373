"""`optimize(model, compile=True)`: one graph for each kind of repeated block."""

import copy
import pickle
from functools import partial

import imbrex
import models
import peft
import pytest
import torch
import torch.nn.functional as F
from reference import ATTENTION, assert_model, gradients, native
from torch import nn, randn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

fused = partial(imbrex.optimize, compile=True)


@pytest.fixture
def graphs():
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(12, 20), nn.Linear(20, 12)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


def stack(kind=Block, depth=4):
    return nn.Sequential(*(kind() for _ in range(depth)))


def squares(x):
    return lambda model: model(x).square().sum()


@pytest.mark.parametrize("build", [models.vit, models.timm_vit, models.bert, models.gpt2])
def test_models_have_stocks_gradients(build):
    loss = (lambda output: output.square().sum()) if build is models.timm_vit else (lambda output: output.loss)
    profile = assert_model(*build(), "linear", ATTENTION, prepare=fused, loss=loss)
    assert "linear + gelu" in str(profile)
    assert "not compiled" not in str(profile)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpoints_and_a_fused_loss(reentrant):
    model, batch = models.llama()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    operators = "rms_norm", "rotary", "linear_cross_entropy"
    assert_model(model.train(), batch, *operators, prepare=partial(fused, fuse_loss=True))


def test_a_checkpoint_draws_the_same_masks_again():
    def seeded_gradients():
        torch.manual_seed(1)
        return gradients(model, lambda m: m(**batch).loss)

    model, batch = models.bert(dropout=0.3)
    fused(model.train())
    expected = seeded_gradients()
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(seeded_gradients(), expected)


@pytest.mark.slow
def test_the_back_end_reaches_checkpointed_layers():
    def compiled(model):
        torch.compiler.reset()
        model.compile(backend="imbrex")
        return model

    model, batch = models.llama()
    model.gradient_checkpointing_enable()
    assert_model(model.train(), batch, "rms_norm", "rotary", prepare=compiled)


def test_layers_and_lengths_share_graphs(graphs):
    model = stack()
    stock = copy.deepcopy(model)
    fused(model)
    for length in 5, 9, 7, 30:
        loss = squares(randn(length, 12, requires_grad=True))
        torch.testing.assert_close(gradients(model, loss), gradients(stock, loss), rtol=1e-4, atol=1e-4)
    assert graphs() == 2  # for the first length, and for any


def test_hooks_run_once_and_may_come_later():
    model, calls, x = fused(stack()), [], randn(5, 12, requires_grad=True)
    model(x)
    model[1].register_forward_hook(lambda *_: calls.append("block"))
    model[2].down.register_forward_hook(lambda module, args, result: result * 0)
    torch.testing.assert_close(model(x), imbrex.restore(copy.deepcopy(model))(x))
    assert calls == ["block"] * 2


def test_a_block_that_cannot_be_traced_runs_unfused_and_says_why():
    class Branching(Block):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    model, loss = stack(Branching), squares(randn(5, 12))
    expected = gradients(model, loss)
    with pytest.warns(UserWarning, match="Branching runs untraced") as caught, native("linear", "gelu") as profile:
        torch.testing.assert_close(gradients(fused(model), loss), expected, rtol=1e-4, atol=1e-4)
    assert len(caught) == 1
    assert "Branching was not compiled: Data-dependent branching" in str(profile)


def test_a_model_without_blocks_says_so():
    with pytest.warns(UserWarning, match="no ModuleList or Sequential of repeated blocks"):
        fused(nn.Linear(3, 3))


def test_a_wrong_input_is_stocks_error():
    with pytest.raises(RuntimeError, match="linear"):
        fused(stack().eval())(randn(5, 13))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_too(clone):
    model, x = fused(stack()), randn(5, 12, requires_grad=True)
    expected = model(x)
    with imbrex.profile() as profile:
        assert torch.equal(clone(model)(x), expected)
    assert "linear + gelu" in str(profile)


def test_generate_gives_stocks_tokens():
    model, batch = models.llama(use_cache=True)
    generate = partial(model.eval().generate, batch["input_ids"][:1], max_new_tokens=4, do_sample=False)
    expected = generate()
    fused(model)
    assert torch.equal(generate(), expected)


def test_a_hook_inside_a_block_is_traced():
    model = fused(stack())
    for block in model:
        block.down.register_forward_hook(lambda module, args, output: output * 2)
    with imbrex.profile() as profile:
        model(randn(5, 12))
    assert "not compiled" not in str(profile)


def test_a_wrong_call_does_not_stop_later_ones_from_being_fused():
    model = fused(stack())
    with pytest.raises((RuntimeError, ValueError)):
        model(randn(5, 7))
    with imbrex.profile() as profile:
        model(randn(5, 12))
    assert "linear + gelu" in str(profile)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_back_end_leaves_alone_a_checkpoint_that_began_before_its_first_graph(reentrant):
    class Dropping(Block):
        def forward(self, x):
            return F.dropout(self.down(self.up(x)), 0.5)

    class Body(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Dropping(), Dropping()])

        def forward(self, x):
            for block in self.blocks:
                if torch.rand([]) >= 0:  # a graph break in a loop, as LayerDrop makes
                    x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
            return x

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = Body()

        def forward(self, x):
            return self.body(x).tanh()

    model = Model()
    model.compile(backend="imbrex")
    for _ in range(2):
        model.zero_grad()
        y = model(randn(40, 12, requires_grad=True))
        y.sum().backward()
        torch.testing.assert_close(model.body.blocks[1].down.bias.grad, ((1 - y * y) * (y != 0) * 2).sum(0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_leaves_out_the_last_product(reentrant):
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(Block.forward, self, x, use_reentrant=reentrant)

    batch = {"input": randn(50, 12, requires_grad=True)}
    profile = assert_model(stack(Checkpointed), batch, prepare=fused, loss=lambda out: out.square().sum())
    assert sum(effort.flops for effort in profile._efforts.values()) == 4 * (2 + 1 + 4) * 2 * 50 * 12 * 20
