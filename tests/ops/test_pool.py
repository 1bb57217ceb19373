"""Large results reuse memory, and are ordinary tensors all the same."""

import copy
import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import imbrex
import pytest
import torch
from imbrex._runtime import pool as _pool
from torch import nn

ONES = torch.ones(500, 500)


def result(value=1.0):
    return imbrex.functional.mul(ONES, value)


@pytest.fixture(autouse=True)
def _empty_pool():
    imbrex.empty_cache()


def test_memory_is_reused_once_it_is_free():
    for _ in range(5):
        result()
    assert _pool.pool.held_bytes() == ONES.nbytes


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda t: t[3:], lambda view: view),
        (lambda t: t.numpy(), torch.from_numpy),
        (lambda t: t.untyped_storage(), lambda storage: torch.empty(0).set_(storage)),
        (torch.to_dlpack, torch.from_dlpack),
    ],
    ids=["view", "numpy", "storage", "dlpack"],
)
def test_memory_that_anything_holds_is_left_alone(hold, read):
    held = hold(result(7))
    result(8), result(9)
    assert (read(held) == 7).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.resize_(900, 900),
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.share_memory_(),
        lambda t: t.numpy(),
    ],
    ids=["grown", "freed", "shared", "numpy"],
)
def test_a_storage_that_was_changed_is_not_handed_out_again(change):
    change(result())
    fresh = result(2)
    assert fresh.untyped_storage().nbytes() == fresh.nbytes
    assert not fresh.is_shared()
    assert (fresh.resize_(600, 600).view(-1)[: ONES.numel()] == 2).all()


def test_it_is_bounded_and_can_be_emptied():
    lengths = random.Random(0)
    for _ in range(100):
        imbrex.functional.gelu(torch.zeros(1).expand(lengths.randrange(1 << 18, 1 << 20)))
    assert 0 < _pool.pool.held_bytes() <= _pool.SPARE_BYTES + (4 << 20)
    kept = result(3)
    imbrex.empty_cache()
    assert _pool.pool.held_bytes() == 0
    result(4)
    assert (kept == 3).all()


def test_threads_never_get_the_same_memory():
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda value: bool((result(value) == value).all()), range(200)))


def test_it_does_without_the_use_count(monkeypatch):
    monkeypatch.setattr(_pool.compat, "CAN_COUNT_HOLDERS", False)
    assert (result(2) == 2).all()
    assert _pool.pool.held_bytes() == 0


def test_the_cost_of_a_block_does_not_grow_with_the_depth(monkeypatch):
    def questions_per_block(depth):
        for _ in range(2):
            asked.clear()
            held = [pool.take(64) for _ in range(depth)]
            held.clear()
        return len(asked) / depth

    pool, asked, is_free = _pool.Pool(), [], _pool._Block.is_free
    monkeypatch.setattr(_pool._Block, "is_free", lambda block: asked.append(None) or is_free(block))
    assert questions_per_block(400) <= 1.5 * questions_per_block(20)


@pytest.mark.parametrize("sizes", [[64], range(6400, 9600, 64), range(6400, 9600)], ids=["one", "some", "many"])
def test_the_cost_of_a_block_does_not_grow_with_the_results_that_are_kept(monkeypatch, sizes):
    def questions_per_block_with(count):
        kept.extend(pool.take(lengths.choice(sizes)) for _ in range(count - len(kept)))
        asked.clear()
        kept.extend(pool.take(lengths.choice(sizes)) for _ in range(200))
        return len(asked) / 200

    pool, asked, kept, is_free, lengths = _pool.Pool(), [], [], _pool._Block.is_free, random.Random(0)
    monkeypatch.setattr(_pool._Block, "is_free", lambda block: asked.append(None) or is_free(block))
    monkeypatch.setattr(_pool, "SPARE_BYTES", 0)
    assert max(questions_per_block_with(200), questions_per_block_with(3000)) < 80


def test_the_cost_of_a_block_does_not_grow_with_the_larger_ones_that_are_lent(monkeypatch):
    pool, asked, is_free = _pool.Pool(), [], _pool._Block.is_free
    held = [pool.take(size) for size in range(6464, 9600, 64)]
    monkeypatch.setattr(_pool._Block, "is_free", lambda block: asked.append(None) or is_free(block))
    count, held_bytes = len(held), pool.held_bytes()
    for _ in range(3):
        held.clear()
        held += [pool.take(6400) for _ in range(count)]
    assert len(asked) <= 3 * 2 * count
    assert pool.held_bytes() == held_bytes


def test_temporaries_are_reused_among_many_results_that_are_kept():
    pool, kept = _pool.Pool(), []
    for _ in range(1000):
        temporaries = [pool.take(64) for _ in range(10)]
        kept.append(temporaries[5])
        temporaries.clear()
    assert pool.held_bytes() <= 1.1 * 64 * len(kept)


def weight_gradient(outputs):
    weight = torch.ones(outputs, 500, requires_grad=True)
    return torch.autograd.grad(imbrex.functional.linear(torch.ones(2, 500), weight).sum(), weight)[0]


def test_weight_gradients_share_a_free_block_without_overlapping():
    imbrex.functional.gelu(torch.ones(2000, 500))
    first, second = weight_gradient(200), weight_gradient(300)
    assert _pool.pool.held_bytes() == 4 * 2000 * 500
    first.zero_()
    imbrex.functional.gelu(torch.ones(2000, 500))
    assert not first.any()
    assert (second == 2).all()
    assert second.untyped_storage().nbytes() == second.nbytes


@pytest.mark.slow
def test_memory_levels_off_over_random_lengths():
    model = nn.Sequential(nn.Embedding(2000, 64), nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 128))
    optimizer, lengths, held = imbrex.optim.AdamW(imbrex.optimize(model).parameters()), random.Random(0), []
    for _ in range(500):
        optimizer.zero_grad()
        model(torch.randint(2000, (lengths.randrange(64, 1024),))).square().mean().backward()
        optimizer.step()
        held.append(_pool.pool.held_bytes())
    assert max(held[100:]) <= 1.1 * max(held[:100])


def test_a_slightly_smaller_tensor_takes_a_free_block():
    address = _pool.empty((1000, 1000), None, torch.float32).data_ptr()
    first, second = (_pool.empty((900, 1000), None, torch.float32) for _ in range(2))
    assert first.data_ptr() == address != second.data_ptr()
    assert first.untyped_storage().nbytes() == first.nbytes


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "use",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: pickle.loads(ForkingPickler.dumps(t)),  # A queue sends it to another process in this way.
        lambda t: t.share_memory_(),
        lambda t: t.resize_(2000, 500)[:400],
        lambda t: t.untyped_storage().resize_(2 * t.nbytes) and t,
    ],
    ids=["deepcopy", "save", "pickle", "send", "share", "resize", "resize the storage"],
)
@pytest.mark.parametrize("is_gradient", [False, True])
def test_a_part_of_a_block_is_an_ordinary_tensor(use, is_gradient):
    address = result().data_ptr()
    part = _pool.empty((400, 500), None, torch.float32, is_gradient=is_gradient).fill_(7)
    assert part.data_ptr() == address
    assert type(part.untyped_storage()) is torch.UntypedStorage
    used = use(part)
    result(8)
    assert torch.equal(used, torch.full((400, 500), 7.0))
    del part, used
    result(9)
    assert _pool.pool.held_bytes() <= 2 * ONES.nbytes


def test_it_does_without_parts_of_blocks(monkeypatch):
    monkeypatch.setattr(_pool.compat, "CAN_SLICE_STORAGES", False)
    result()
    assert (weight_gradient(400) == 2).all()
    assert _pool.pool.held_bytes() == ONES.nbytes + 4 * 400 * 500
