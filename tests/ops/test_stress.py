import multiprocessing
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import imbrex
import pytest
import torch
from imbrex import functional
from imbrex._check import memory
from marks import not_on_windows, slow_but
from reference import ATTENTION, assert_operator


def step(seed):
    """Large enough for the pool and for several threads."""
    generator = torch.Generator().manual_seed(seed)
    x, weight = (torch.randn(shape, generator=generator).requires_grad_() for shape in [(4, 150, 128), (128, 128)])
    hidden = functional.gelu(functional.linear(functional.layer_norm(x, [128]), weight))
    loss = functional.sum(functional.softmax(functional.scaled_dot_product_attention(hidden, hidden, x), -1)[..., 0])
    return torch.autograd.grad(loss, weight)[0]


def test_several_python_threads():
    expected = list(map(step, range(6)))
    with imbrex.profile() as profile, ThreadPoolExecutor(6) as threads:
        found = list(threads.map(step, [*range(6)] * 8))
    torch.testing.assert_close(found, expected * 8, rtol=0, atol=0)
    assert profile.native["linear"] == 48


@pytest.mark.filterwarnings("ignore:.*fork")
@not_on_windows
def test_forked_workers_of_a_data_loader():
    class Steps(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, seed):
            with torch.no_grad():
                return forward(seed)

    def forward(seed):
        return functional.softmax(functional.linear(x + seed, x[:200]), -1)

    x = torch.randn(600, 128)
    expected = list(map(forward, range(6)))
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": multiprocessing.get_context("fork")}
    with (
        imbrex.profile(),
        imbrex._runtime.counters._lock,
        imbrex._runtime.pool.pool._lock,
    ):  # as another thread might hold them
        found = list(torch.utils.data.DataLoader(Steps(), **options, timeout=60))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


OUT_OF_MEMORY = """
import psutil, resource, torch
from imbrex import functional

x = torch.randn(2048, 2048)
expected = functional.softmax(x, 0).clone()
used = psutil.Process().memory_info().vms
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), resource.RLIM_INFINITY))
huge = x.new_ones(1).expand(1 << 15, 1 << 15)
targets = torch.zeros(1 << 15, dtype=torch.int64)
for call in lambda: functional.gelu(huge), lambda: functional.cross_entropy(huge, targets):  # a result, a temporary
    try:
        call()
    except (MemoryError, RuntimeError):
        print("refused")
    assert torch.equal(functional.softmax(x, 0), expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_failed_allocation_is_an_exception_and_the_next_call_works():
    run = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], capture_output=True, text=True)
    assert (run.returncode, run.stdout.split()) == (0, ["refused"] * 2), run.stderr


def test_the_pool_gives_way_when_memory_runs_out(monkeypatch):
    def block(size, for_gradients):
        if imbrex._runtime.pool.pool.held_bytes() > 0:
            raise RuntimeError("can't allocate memory")
        return real_block(size, for_gradients)

    real_block = imbrex._runtime.pool._Block
    functional.gelu(torch.ones(1 << 18))
    monkeypatch.setattr(imbrex._runtime.pool, "_Block", block)
    assert functional.add(torch.ones(1 << 18 | 1), 1).eq(2).all()


def test_attention_at_16384_tokens_takes_linear_memory():
    def growth(tokens):
        inputs = [torch.randn(1, tokens, 32, requires_grad=True) for _ in range(3)]
        attend = lambda: functional.scaled_dot_product_attention(*inputs, is_causal=True).sum().backward()  # noqa: E731
        peak = memory.peak_growth(attend)
        assert inputs[2].grad.sum().item() == pytest.approx(tokens * 32, rel=1e-4)  # each query's weights sum to 1
        return peak

    assert growth(16384) < 16384 * 32 * 4 * 8 + (16 << 20)  # the scores would take 1 GiB


class Problems(random.Random):
    """Draws calls independently. Hypothesis would spend a third of them on shapes and strides that it has tried."""

    def size(self):
        return self.choice([self.randint(1, 9), self.randint(1, 40), self.choice([1, 16, 17, 48, 64, 65, 97, 130])])

    def batch(self):
        return [self.randint(1, 3) for _ in range(self.randint(0, 2))]

    def tensor(self, *shape):
        """Its axes lie in any order, with gaps, an offset, or a stride of zero."""
        strides, span = [0] * len(shape), self.choice([1, 1, 1, 2])
        order = self.sample(range(len(shape)), len(shape)) if self.random() < 0.5 else reversed(range(len(shape)))
        for axis in order:
            if self.random() > 0.05:
                strides[axis], span = span, span * shape[axis] + self.choice([0, 0, 3])
        return torch.randn(span + 3).as_strided(shape, strides, self.randint(0, 3))

    def broadcasting(self, shape):
        return self.tensor(*(self.choice([size, size, 1]) for size in shape[self.randint(0, len(shape)) :]))

    def problem(self):
        batch, (m, n, k), new = self.batch(), (self.size() for _ in range(3)), self.tensor
        x, axis = new(*batch, m, n), self.randrange(len(batch) + 2)
        return self.choice(
            [
                lambda: (self.choice(["add", "mul"]), x, self.broadcasting(x.shape)),
                lambda: (self.choice(["gelu", "silu"]), x),
                lambda: (self.choice(["sum", "softmax"]), x, axis),
                lambda: ("matmul", x, new(*batch[self.randint(0, 2) :], n, k)),
                lambda: ("linear", x, new(k, n), new(k)),
                lambda: ("layer_norm", x, [n], new(n), new(n), 0.01),
                lambda: ("rms_norm", x, [n], new(n), 0.01),
                lambda: ("embedding", torch.randint(k, (*batch, m)), new(k, n)),
                lambda: ("cross_entropy", new(m, n), torch.randint(n, (m,))),
                lambda: (ATTENTION, x, new(*batch, k, n), new(*batch, k, self.size()), None, 0.0, self.random() < 0.5),
            ]
        )()


@pytest.mark.parametrize("seed", slow_but([0], range(10)))
def test_a_thousand_random_shapes_and_strides(seed):
    problems = Problems(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(1 + seed % 2)
    for number in range(1000):
        name, *arguments = problems.problem()
        # A score's gradient is the difference of two sums over a value's width, and is zero if all keys are alike.
        terms = arguments[2].shape[-1] ** 0.5 if name == ATTENTION else 1.0
        try:
            assert_operator(name, *arguments, terms=terms)
        except AssertionError as error:
            layouts = [(tuple(t.shape), t.stride()) if torch.is_tensor(t) else t for t in arguments]
            raise AssertionError(f"number {number}: {name} of {layouts}") from error
