"""These Triton kernels are tested both on this machine's own target and on the others."""

import torch
import triton
import triton.language as tl


@triton.jit
def product(a, b, c, m, n, k, a_strides, b_strides, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.program_id(1) * N + tl.arange(0, N)[None, :]
    steps = tl.arange(0, K)
    a += rows % m * a_strides[0] + steps[None, :] * a_strides[1]
    b += steps[:, None] * b_strides[0] + columns % n * b_strides[1]
    total = tl.zeros((M, N), c.dtype.element_ty)
    for done in range(0, k, K):
        left, right = tl.load(a, steps[None, :] < k - done, 0.0), tl.load(b, steps[:, None] < k - done, 0.0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
        a += K * a_strides[1]
        b += K * b_strides[0]
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def assert_product(dtype, sum_type, turned, tile):
    depth, largest = (3000, 128) if dtype == torch.int8 else (75, 4)  # so that every sum is exact
    a, b = (torch.randint(-largest, largest, shape).to(dtype) for shape in ((70, depth), (depth, 45)))
    a, b = (x.T.contiguous().T if name in turned else x for name, x in (("a", a), ("b", b)))
    c, grid = torch.empty(70, 45, dtype=sum_type), (triton.cdiv(70, tile[0]), triton.cdiv(45, tile[1]))
    product[grid](a, b, c, 70, 45, depth, a.stride(), b.stride(), *tile)
    assert torch.equal(c.double(), a.double() @ b.double())


@triton.jit
def recurrence(decay_a, a, decay_b, b):
    return decay_a * decay_b, a * decay_b + b


@triton.jit
def moments(count_a, mean_a, count_b, mean_b):
    return count_a + count_b, (count_a * mean_a + count_b * mean_b) / (count_a + count_b)


@triton.jit
def combinations(x, decays, scanned, means, AXIS: tl.constexpr):
    at = tl.reshape(tl.arange(0, 2048), (4, 8, 64))
    values = tl.load(x + at)
    tl.store(scanned + at, tl.associative_scan((tl.load(decays + at), values), AXIS, recurrence)[1])
    mean = tl.reduce((tl.full(at.shape, 1.0, tl.float32), values), AXIS, moments)[1]
    tl.store(means + tl.arange(0, mean.numel), tl.ravel(mean))


def assert_scan_and_reduction(axis):
    (x, decays, scanned), state = torch.rand(3, 4, 8, 64), 0
    combinations[(1,)](x, decays, scanned, means := torch.empty_like(x.mean(axis)), axis)
    states = [state := state * decay + step for step, decay in zip(x.unbind(axis), decays.unbind(axis), strict=True)]
    torch.testing.assert_close((scanned, means), (torch.stack(states, axis), x.mean(axis)))


@triton.jit
def meet(arrived, seen):
    """Reads what the next program has written before a barrier across the grid."""
    own, count = tl.program_id(0), tl.num_programs(0)
    tl.store(seen + own, own)
    tl.atomic_add(arrived, 1, sem="release")
    while tl.atomic_add(arrived, 0, sem="acquire") < count:
        pass
    tl.store(seen + count + own, tl.load(seen + (own + 1) % count))


def assert_cooperation(programs):
    arrived, seen = torch.zeros(1, dtype=torch.int32), torch.zeros(2, programs, dtype=torch.int32)
    meet[(programs,)](arrived, seen, launch_cooperative_grid=True)
    assert seen[1].tolist() == [*range(1, programs), 0]


@triton.jit
def double(x, y, length, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < length), at < length)


def doubled_sine(x):
    y = torch.empty_like(x)
    double[(triton.cdiv(len(x), 64),)](x.sin(), y, len(x), 64)
    return y + 1
