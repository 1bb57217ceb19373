"""Whatever reads a skipped row after the blocks gets stock's value, in the first call or in any later one."""

import copy
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import imbrex
import markupsafe
import models
import pytest
import torch
import torch.nn.functional as F
import transformers
from padded_blocks import REAL, Block, Model, close, first_position, forget_calls, results_and_gradients, skips
from reference import gradients, native
from torch import nn, randn
from torch.utils.checkpoint import checkpoint
from trl.trainer.utils import add_fused_lm_head

pytestmark = pytest.mark.filterwarnings("ignore:imbrex. skip_padding=True has no effect")

LABELS = torch.arange(51).view(3, 17).remainder(5).masked_fill(~REAL, -100)


@pytest.fixture(scope="module")
def traced_models():
    """All tests share these models, so that the block is traced only once."""
    torch.manual_seed(0)
    whole = imbrex.optimize(Model())  # It has our dropout masks.
    promised, unasked = (copy.deepcopy(whole) for _ in range(2))
    return whole, imbrex.optimize(promised, skip_padding=True), imbrex.optimize(unasked, compile=True)


@pytest.fixture(params=["promised", "unasked"])
def pair(request, traced_models):
    forget_calls(traced_models)
    return traced_models[0], traced_models[1 if request.param == "promised" else 2]


def masked_mean(model, hidden, real):
    mask = real.unsqueeze(-1).expand(hidden.size()).to(hidden.dtype)
    return F.normalize((hidden * mask).sum(1) / mask.sum(1))


def last_real_position(model, hidden, real):
    return model.out(hidden)[torch.arange(3), real.sum(1) - 1]


def ignored_labels(model, hidden, real):
    return F.cross_entropy(model.out(hidden).float().view(-1, 5), LABELS.view(-1))


def ignored_labels_by_imbrex(model, hidden, real):
    return imbrex.functional.linear_cross_entropy(hidden, model.out.weight, LABELS)


def attention_pooling(model, hidden, real):
    weights = model.out(hidden).mT.masked_fill(~real[:, None], -torch.inf).softmax(-1)
    return weights @ hidden


def masked_maximum(model, hidden, real):
    hidden = hidden.clone()
    hidden[~real] = -1e9
    return hidden.max(1).values


@pytest.mark.parametrize(
    "head",
    [
        *(first_position, masked_mean, last_real_position, ignored_labels, ignored_labels_by_imbrex),
        *(attention_pooling, masked_maximum, lambda model, hidden, real: hidden[real]),
    ],
)
def test_rows_that_end_unread_are_skipped_by_the_second_call(pair, head):
    skips(pair, REAL, head)
    assert skips(pair, REAL, head)


def through_a_view(model, hidden, real):
    hidden = hidden * 1
    view = hidden[:, :1]
    hidden[:, :1] += hidden[:, -1:]
    return view * 2


def into_a_buffer(model, hidden, real):
    buffer = torch.zeros(3, 8)
    buffer.add_(hidden[:, -1])
    return buffer


def trained_gate(model, hidden, real):
    return (hidden * (model.out.bias[0] - model.out.bias[0].detach() + real[..., None])).sum(1)


def loss_and_then_a_read(model, hidden, real):
    return ignored_labels(model, hidden, real) + hidden.mean()


def scripted(model, hidden, real):
    return torch.jit.CompilationUnit("def f(x):\n    return x.mean(1)\n").f(hidden)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dout):
        return -dout


class AuxiliaryLoss(torch.autograd.Function):
    """Its forward pass never looks at the loss, as in DeepSeek's experts."""

    @staticmethod
    def forward(ctx, x, loss):
        return x

    @staticmethod
    def backward(ctx, dout):
        return dout, torch.ones(())


def edit_and_then_a_read(model, hidden, real):
    pooled = model.out(hidden[:, 0])
    return (pooled @ pooled.T).fill_diagonal_(-5) + hidden.mean()


def hook_and_then_a_read(model, hidden, real):
    first = hidden[:, 0]
    result = model.out(first) + (first * hidden[:, -1]).mean()
    first.register_hook(torch.neg)
    return result


def trained_fill(model, hidden, real):
    zero = model.out.bias[0] - model.out.bias[0].detach()
    return (torch.where(real[..., None], torch.ones(()), zero) * hidden).sum(1)


COMPILED_MEAN = torch.compile(lambda x: x.mean(1), backend="eager", fullgraph=True)
READERS = {
    "function and then a read": lambda model, hidden, real: Reversal.apply(hidden[:, 0]) + hidden.mean(),
    "auxiliary loss": lambda model, hidden, real: AuxiliaryLoss.apply(hidden[:, 0] * 1, hidden.square().mean()),
    "unseen alias": lambda model, hidden, real: hidden[:, 0] + nn.Parameter(hidden.detach() * 2, False).mean(1),
    "checkpoint": lambda model, hidden, real: checkpoint(lambda x: x.sin().mean(1), hidden, use_reentrant=True),
    **{head.__name__: head for head in (edit_and_then_a_read, hook_and_then_a_read, trained_fill)},
    "function": lambda model, hidden, real: Reversal.apply(model.out(hidden)).mean(1),
    "span scores": lambda model, hidden, real: model.out(hidden)[..., 0],
    "token scores": lambda model, hidden, real: model.out(hidden),
    "last position": lambda model, hidden, real: hidden[:, -1],
    "all labels": lambda model, hidden, real: F.cross_entropy(model.out(hidden).mT, LABELS.clamp(min=0)),
    "convolution": lambda model, hidden, real: F.avg_pool1d(hidden.mT, 3, 1, 1).mT[real],
    "moved rows": lambda model, hidden, real: torch.cat([hidden[:, 5:], hidden[:, :5]], 1),
    "number": lambda model, hidden, real: hidden[:, 0] * float(hidden.detach()[2, -1, 0]),
    "numpy": lambda model, hidden, real: hidden[:, 0] * hidden.detach().numpy().std(),
    "vmap": lambda model, hidden, real: torch.vmap(lambda rows: rows.mean(0))(hidden),
    "our operator": lambda model, hidden, real: imbrex.functional.sum(hidden, 1),
    "compiled": lambda model, hidden, real: COMPILED_MEAN(hidden),
    **{head.__name__: head for head in (through_a_view, into_a_buffer, trained_gate, loss_and_then_a_read, scripted)},
}


@pytest.mark.parametrize("reader", READERS)
def test_a_read_in_the_first_call_or_in_a_later_one(pair, reader):
    if vars(pair[1])["_imbrex_options"].skip_padding is None:
        skips(pair, REAL, first_position)  # Now it skips, and the reader comes as a surprise.
    for _ in range(3):
        assert not skips(pair, REAL, READERS[reader])


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("extent", ["block", "model"])
def test_left_padding_comes_late_to_a_classifier(pair, reentrant, extent):
    call = partial(checkpoint, use_reentrant=reentrant) if reentrant is not None else lambda f, *args: f(*args)
    if extent == "model":
        pair = [models.Formula(lambda model, x, *args: call(lambda x: model(x, *args), x), each) for each in pair]
    options = (first_position, call) if extent == "block" else (first_position,)
    assert [skips(pair, real, *options) for real in (REAL, REAL, REAL.flip(1))][1:] == [True, False]


def test_returned_hidden_states_are_skipped_only_under_the_promise(pair):
    for _ in range(3):
        hidden = []
        for model in pair:
            torch.manual_seed(1)
            hidden.append(model(randn(3, 17, 8), REAL, lambda model, hidden, real: hidden))
        close(hidden[1][REAL], hidden[0][REAL])
        assert torch.allclose(*hidden, atol=1e-4) == (vars(pair[1])["_imbrex_options"].skip_padding is None)


def test_what_a_hook_keeps_has_stocks_values_and_gradient(pair):
    def program(model):
        kept = []
        torch.manual_seed(1)
        with model.blocks[0].register_forward_hook(lambda module, args, result: kept.append(result)):
            loss = model(randn(3, 17, 8), REAL, ignored_labels)
        return kept, torch.autograd.grad(loss + kept[0].square().mean(), kept)

    skips(pair, REAL, ignored_labels)
    close(program(pair[1]), program(pair[0]))


def test_a_replay_has_the_autocast_of_the_first_run(pair):
    def program(model):
        def call_block(block, *args):
            with torch.autocast("cpu"):
                return block(*args)

        return results_and_gradients(model, REAL.flip(1), first_position, call_block)

    whole = imbrex.optimize(copy.deepcopy(pair[0]), compile=True, skip_padding=False)  # It rounds as a graph does.
    torch.testing.assert_close(program(pair[1]), program(whole), rtol=1e-3, atol=1e-3)


def test_an_exception_leaves_stocks_values_in_what_was_kept(pair):
    def keep_and_stop(model, hidden, real):
        kept.append(hidden)
        raise StopIteration

    kept = []
    skips(pair, REAL, first_position)
    for model in pair:
        with pytest.raises(StopIteration):
            results_and_gradients(model, REAL, keep_and_stop)
    close(*kept)


def test_the_gradient_by_returned_scores_that_a_masked_loss_came_from(pair):
    def head(model, hidden, real):
        return (scores := model.out(hidden)), F.cross_entropy(scores.mT, LABELS)

    def program(model):
        torch.manual_seed(1)
        scores, loss = model(randn(3, 17, 8), REAL, head)
        return scores, torch.autograd.grad(loss, scores)

    close(program(pair[1]), program(pair[0]))


def test_reentrant_checkpoints_of_two_lengths_before_one_backward_pass():
    def loss(model):
        torch.manual_seed(1)
        call = partial(checkpoint, use_reentrant=True)
        inputs = [(randn(3, length, 8, requires_grad=True), REAL[:, :length]) for length in (17, 17, 14)]
        return sum(model(*each, first_position, call).sum() for each in inputs)

    whole = imbrex.optimize(Model())
    ours = imbrex.optimize(copy.deepcopy(whole), compile=True)
    with native("skip_padding"):
        close(gradients(ours, loss), gradients(whole, loss))


def test_the_promise_holds_inside_a_loss_module(traced_models):
    """sentence-transformers' losses leave the hidden states in the dict that they were given."""

    class Loss(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x, features):
            features["hidden"] = self.model(x, REAL, lambda model, hidden, real: hidden)
            return masked_mean(self.model, features["hidden"], REAL)

    assert skips([Loss(model) for model in traced_models[:2]], {})


def test_the_promise_does_not_reach_a_models_own_head():
    """Its `forward` is called directly here, so the outermost call that imbrex sees is that of the encoder."""
    config = transformers.BertConfig(**models.SIZES, vocab_size=models.WORDS)
    model, batch = transformers.BertForQuestionAnswering(config).eval(), models.padded_text()
    del batch["labels"]
    expected = model(**batch).start_logits
    imbrex.optimize(model, skip_padding=True)
    for call in model.forward, model:
        close(call(**batch).start_logits, expected)


def test_a_fused_loss_whose_labels_are_the_inputs():
    model, batch = models.llama()
    batch["labels"] = batch["input_ids"]
    expected = gradients(model, lambda m: m(**batch).loss)
    imbrex.optimize(model, skip_padding=True, fuse_loss=True)
    for _ in range(2):
        close(gradients(model, lambda m: m(**batch).loss), expected)


def test_a_chunked_loss_in_an_autograd_function_is_skipped_once_it_has_been_seen_to_end_the_rows():
    stock, batch = models.llama()
    ours = imbrex.optimize(copy.deepcopy(stock), skip_padding=True)
    for model in stock, ours:
        add_fused_lm_head(model)
    expected = gradients(stock, lambda m: m(**batch, fused_lm_head=True).loss)
    for _ in range(3):
        with imbrex.profile() as profile:
            close(gradients(ours, lambda m: m(**batch, fused_lm_head=True).loss), expected)
    assert profile.native["skip_padding"]
    assert "padding was computed" not in str(profile)

    batch["labels"] = batch["input_ids"]
    with pytest.raises(RuntimeError, match="skip_padding"):
        ours(**batch, fused_lm_head=True)
    close(*(model(**batch, fused_lm_head=True).loss for model in (ours, stock)))


def in_a_pool(model, hidden, real):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(hidden.mean, 1).result()


def in_a_waiting_thread(model, hidden, real):
    JOBS.put(hidden)
    return ANSWERS.get()


def through_a_capsule(model, hidden, real):
    return hidden[:, 0] * torch.from_dlpack(torch.utils.dlpack.to_dlpack(hidden.detach()))[..., 0].mean()


def through_an_extension(model, hidden, real):
    """MarkupSafe's C function stands for one that reads a tensor's memory, since no arguments can be seen."""
    markupsafe.escape("<")
    return hidden[:, 0]


JOBS, ANSWERS = queue.Queue(), queue.Queue()


@pytest.mark.parametrize("reader", [in_a_pool, in_a_waiting_thread, through_a_capsule, through_an_extension])
def test_a_read_that_no_mode_is_shown(pair, reader):
    def serve():
        while (hidden := JOBS.get()) is not None:
            ANSWERS.put(hidden.mean(1))

    (worker := threading.Thread(target=serve)).start()
    try:
        if vars(pair[1])["_imbrex_options"].skip_padding is None:
            skips(pair, REAL, first_position)
            assert skips(pair, REAL, first_position)  # The reader comes as a surprise.
        assert [skips(pair, REAL, reader) for _ in range(3)] == [False] * 3
    finally:
        JOBS.put(None)
        worker.join()
    assert sys.getprofile() is None


def test_a_profiler_is_left_alone_and_what_it_hides_proves_nothing(pair):
    def profiler(frame, event, argument):
        functions.add(frame.f_code)

    functions = set()
    sys.setprofile(profiler)
    try:
        skipped = [skips(pair, REAL, first_position) for _ in range(2)]
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert first_position.__code__ in functions
    assert skipped == [vars(pair[1])["_imbrex_options"].skip_padding is True] * 2


@pytest.mark.parametrize(("added", "is_trusted"), [(-1e4, False), (-1e9, True)])
def test_a_mask_that_scores_can_show_through_takes_the_promise(pair, added, is_trusted):
    mask = torch.zeros(3, 17).masked_fill(~REAL, added)
    skips(pair, mask, first_position)
    assert skips(pair, mask, first_position) == (is_trusted or vars(pair[1])["_imbrex_options"].skip_padding is True)


def test_a_late_read_under_ddp_with_reentrant_checkpoints(traced_models, tmp_path):
    """A replay would give DDP some gradients twice, so nothing is skipped without the promise."""
    call = partial(checkpoint, use_reentrant=True)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        pair = [nn.parallel.DistributedDataParallel(copy.deepcopy(model)) for model in traced_models[::2]]
        assert [skips(pair, real, first_position, call) for real in (REAL, REAL, REAL.flip(1))] == [False] * 3
    finally:
        torch.distributed.destroy_process_group()


def test_padding_is_found_again_after_calls_that_had_none(pair):
    def head(model, hidden, real):
        modes.append(torch.overrides._get_current_function_mode_stack())
        return first_position(model, hidden, real)

    modes = []
    assert not any(skips(pair, torch.ones_like(REAL), head) for _ in range(4))
    assert len(modes[-1]) == len(modes[-2]) == len(modes[1]) - 1  # The tracker is no longer on the stack.
    assert [skips(pair, REAL, head) for _ in range(3)][-1]


class CachingBlock(Block):
    def forward(self, x, real):
        return super().forward(x, real), self.layer(x).view(3, 17, 2, 4).transpose(1, 2)


class CachingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([CachingBlock(), CachingBlock()])

    def forward(self, x):
        cache = transformers.DynamicCache()
        for index, block in enumerate(self.blocks):
            x, keys = block(x, REAL)
            cache.update(keys, keys, index)
        return x[:, 0], cache


@pytest.mark.parametrize("options", [{"compile": True}, {"skip_padding": True}])
def test_a_returned_kv_cache_is_a_read_and_soon_ends_the_following(options):
    def program(model):
        torch.manual_seed(1)
        first, cache = model(randn(3, 17, 8))
        keys = [layer.keys for layer in cache.layers]
        return first, keys, torch.autograd.grad(first.sum() + keys[1].sin().sum(), list(model.parameters()))

    whole = imbrex.optimize(CachingModel())
    ours, was_followed = imbrex.optimize(copy.deepcopy(whole), **options), []
    for _ in range(6):
        with imbrex.profile() as profile:
            close(program(ours), program(whole))
        was_followed.append("padding was computed" in str(profile))
    assert was_followed == [True, True, False, False, False, False]
