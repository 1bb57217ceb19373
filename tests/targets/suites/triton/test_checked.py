"""These run with IMBREX_TARGET=checked, which tests/targets/test_other_targets.py sees to."""

import re

import pytest
import torch
import triton
import triton.language as tl
import triton_cases


def line_of(kernel, number):
    return re.escape(f"{__file__}:{kernel.fn.__code__.co_firstlineno + 1 + number}")


@triton.jit
def copy(x, y, loaded, stored, shift):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    values = tl.load(x + at + shift, at < loaded)
    tl.store(y + at, values, at < stored)


@pytest.mark.parametrize(
    ("limits", "line", "fault"),
    [
        ((64, 50, 0), 2, "reads element 50 of x, which has 50"),
        ((50, 51, 0), 3, "writes element 50 of y, which has 50"),
        ((50, 50, -2), 2, "reads element -2 of x"),
    ],
)
def test_an_access_out_of_bounds_even_into_the_next_tensor(limits, line, fault):
    memory = torch.zeros(3, 50)
    with pytest.raises(RuntimeError, match=f"{line_of(copy, line)}: out of bounds: it {fault}"):
        copy[(2,)](memory[0], memory[1], *limits)
    assert not memory[2].any()


@triton.jit
def clear(x, stride, width):
    at = tl.arange(0, 16)
    tl.store(x + tl.program_id(0) * stride + at, 0.0, at < width)


@pytest.mark.parametrize("view", [lambda x: x[:, :10], lambda x: x[:, :10].T, lambda x: x.view(2, 2, 16)[..., :10]])
def test_an_access_between_the_rows_of_a_view(view):
    x = torch.ones(4, 16)
    clear[(4,)](view(x), 16, 10)
    with pytest.raises(RuntimeError, match=f"{line_of(clear, 2)}: out of bounds: it writes element 10 of x"):
        clear[(3,)](view(x), 16, 11)
    assert x[:, 10:].all()


def test_reading_what_another_program_writes_through_another_name():
    x = torch.zeros(64)
    copy[(2,)](x, x, 64, 64, 0)
    race = f"{line_of(copy, 3)}: a race: it writes element 32 of ., which program .0, 0, 0. reads at {line_of(copy, 2)}"
    with pytest.raises(RuntimeError, match=race + r", in program \(1, 0, 0\) of copy"):
        copy[(2,)](x, x, 60, 60, 2)


@triton.jit
def count(lock, total, HOW: tl.constexpr):
    if HOW == "lock":
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
    if HOW == "atomic":
        tl.atomic_add(total, 1)
    else:
        tl.store(total, tl.load(total) + 1)
    tl.atomic_xchg(lock, 0)


def test_locks_and_atomics_are_no_race():
    lock, total = torch.zeros(2, 1, dtype=torch.int32)
    for how in "lock", "atomic":
        count[(5,)](lock, total, how)
    assert total == 10
    with pytest.raises(RuntimeError, match="a race: it reads element 0 of total"):
        count[(5,)](lock, total, "neither")


def test_a_deadlock():
    with pytest.raises(RuntimeError, match=f"{line_of(count, 2)}: a deadlock"):
        count[(2,)](*torch.ones(2, 1, dtype=torch.int32), "lock")


@triton.jit
def chosen(x, y, n):
    if n > 5:
        return y
    return x


@triton.jit
def writes_eight(x, y, n):
    if n > 7:
        x = y
        if n > 9:
            return
    for _ in range(n):
        tl.store(chosen(x, y, n) + tl.arange(0, 8), 1)


def test_bounds_follow_a_pointer_through_returns():
    with pytest.raises(RuntimeError, match="writes element 4 of x, which has 4"):
        writes_eight[(1,)](torch.zeros(4), torch.zeros(4), 2)


@triton.jit
def hands_over(x, flag):
    if tl.program_id(0) < 2:
        tl.store(x + 1 + tl.program_id(0), tl.load(x))
    if tl.program_id(0) != 1:
        tl.atomic_add(flag, 1)
    if tl.program_id(0) == 2:
        tl.store(x, 1)


def test_a_reader_that_has_not_released_behind_one_that_has():
    with pytest.raises(RuntimeError, match=r"writes element 0 of x, which program \(1, 0, 0\) reads"):
        hands_over[(3,)](torch.zeros(3), torch.zeros(1))


@triton.jit
def barrier(flags):
    tl.atomic_xchg(flags + tl.program_id(0), 1)
    while tl.min(tl.load(flags + tl.arange(0, 4), volatile=True)) == 0:
        pass


def test_a_barrier_across_the_grid():
    with pytest.raises(RuntimeError, match="a deadlock"):
        barrier[(4,)](torch.zeros(4, dtype=torch.int32))


def test_a_barrier_in_a_cooperative_launch():
    triton_cases.assert_cooperation(programs=4)


@triton.jit
def asserts(x):
    tl.device_assert(tl.load(x) > 0, "positive")


def test_assertions_are_always_on():
    with pytest.raises(RuntimeError, match="assertion failed: positive"):
        asserts[(1,)](torch.zeros(1))
