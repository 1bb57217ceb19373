"""Hypothesis strategies for shapes and strides."""

import torch
from hypothesis import strategies as st

small = st.integers(1, 5)
ragged = st.one_of(st.integers(0, 70), st.sampled_from([1, 6, 16, 48, 64, 65, 97, 129, 241, 400]))
positive = ragged.filter(bool)
batches = st.lists(small, max_size=2).map(tuple)


@st.composite
def tensors(draw, shape, expanded=True):
    """Gaussian values, whose axes lie in any order, with gaps, an offset, or a stride of zero."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    if not shape or draw(st.booleans()):
        return torch.randn(shape, generator=generator)
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 0] if expanded else [1, 1, 1, 2])) for _ in shape]
    starts = [draw(st.integers(0, 1)) for _ in shape]
    whole = torch.randn([starts[axis] + max(1, shape[axis] * steps[axis]) for axis in order], generator=generator)
    whole = whole.permute([order.index(axis) for axis in range(len(shape))])
    cuts = (slice(a, a + (n * step if step else 1), step or 1) for a, n, step in zip(starts, shape, steps, strict=True))
    return whole[tuple(cuts)].expand(shape)


@st.composite
def broadcasting_to(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)
