"""A wrong argument is named, with what was expected. What has no kernel goes to stock, and says so."""

import re

import imbrex
import pytest
import torch
import torch.nn.functional as F
from reference import ATTENTION
from torch import randn, tensor

HEAD = randn(1, 2, 3, 4)


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("linear", (randn(3, 4), randn(5, 6)), {}, "weight must have shape [5, 4], but has [5, 6]"),
        ("linear", (randn(3, 4), randn(5, 4), randn(6)), {}, "bias must have shape [5], but has [6]"),
        (
            "linear",
            (randn(3, 4), randn(5, 4).double()),
            {},
            "weight must be float32, bfloat16 or float16, but is float64",
        ),
        ("linear", (randn(()), randn(5, 4)), {}, "input must have 1 or more dimensions"),
        ("linear", (randn(3, 4), randn(())), {}, "weight must have 2 or more dimensions"),
        ("linear", (randn(3, 4), randn(2, 5, 4)), {}, "weight must have shape"),
        ("matmul", (randn(3, 4), randn(5, 6)), {}, "other must have shape [4, 6], but has [5, 6]"),
        ("matmul", (randn(2, 3, 4), randn(3, 4, 5)), {}, "other must have a batch that broadcasts"),
        ("matmul", (randn(3, 4), randn(4, 5).long()), {}, "other must be float32, bfloat16 or float16, but is int64"),
        ("matmul", (randn(3), randn(())), {}, "other must have 1 or more dimensions"),
        ("add", (randn(3, 4), randn(5)), {}, "other must broadcast with input's shape [3, 4], but has [5]"),
        ("sum", (randn(3, 4), 2), {}, "dim must be in [-2, 1], but is 2"),
        ("sum", (randn(3, 4), (1, -1)), {}, "dim must name each dimension at most once"),
        ("softmax", (randn(3, 4), -3), {}, "dim must be in [-2, 1], but is -3"),
        ("gelu", (randn(3), "fast"), {}, "approximate must be 'none' or 'tanh'"),
        ("dropout", (randn(3), 1.5), {}, "p must be between 0 and 1"),
        ("layer_norm", (randn(3, 4), (5,)), {}, "normalized_shape must be the last sizes of input's shape [3, 4]"),
        ("layer_norm", (randn(3, 4), ()), {}, "normalized_shape must be"),
        ("layer_norm", (randn(4), (2, 4)), {}, "normalized_shape must be"),
        ("layer_norm", (randn(3, 4), (4,), randn(3)), {}, "weight must have shape [4], but has [3]"),
        ("cross_entropy", (randn(2, 4), tensor([1, 4])), {}, "target must hold indices in [0, 4) or -100, but holds 4"),
        ("cross_entropy", (randn(2, 4), tensor([1, -1])), {}, "but holds -1"),
        ("cross_entropy", (randn(2, 4), tensor([1, 2, 3])), {}, "target must have shape [2], but has [3]"),
        ("cross_entropy", (randn(2, 4), tensor([1.0, 2.0])), {}, "target must be int64, but is float32"),
        ("cross_entropy", (randn(2, 4), tensor([1, 2]), randn(3)), {}, "weight must have shape [4]"),
        ("cross_entropy", (randn(2, 4), tensor([1, 2])), {"reduction": "max"}, "reduction must be"),
        ("cross_entropy", (randn(2, 4), tensor([1, 2])), {"label_smoothing": 2}, "label_smoothing must be between"),
        ("rms_norm", (randn(3, 4), (4,), randn(3)), {}, "weight must have shape [4], but has [3]"),
        ("embedding", (tensor([0, 5]), randn(5, 2)), {}, "input must hold indices in [0, 5), but holds 5"),
        ("embedding", (tensor([0.0]), randn(5, 2)), {}, "input must be int64, but is float32"),
        ("embedding", (tensor([0]), randn(5, 2), 5), {}, "padding_idx must be in [-5, 5), but is 5"),
        ("linear_cross_entropy", (randn(2, 4), randn(3, 5), tensor([1, 2])), {}, "weight must have shape [3, 4]"),
        ("linear_cross_entropy", (randn(2, 4), randn(3, 4), tensor([1, 3])), {}, "target must hold indices in [0, 3)"),
        (ATTENTION, (HEAD, randn(1, 2, 3, 5), HEAD), {}, "key must have shape [1, 2, 3, 4], but has [1, 2, 3, 5]"),
        (ATTENTION, (HEAD, HEAD, randn(1, 2, 9, 4)), {}, "value must have shape [1, 2, 3, 4]"),
        (ATTENTION, (HEAD, randn(1, 3, 3, 4), HEAD), {}, "key must have leading sizes that broadcast"),
        (ATTENTION, (HEAD, *randn(2, 1, 3, 3, 4)), {"enable_gqa": True}, "heads that divides the query's 2"),
        (ATTENTION, (HEAD, HEAD, HEAD, randn(3, 4)), {}, "attn_mask must broadcast to shape [1, 2, 3, 3]"),
        (
            ATTENTION,
            (HEAD, HEAD, HEAD, torch.ones(3, 3).long()),
            {},
            "attn_mask must be float32, bfloat16 or float16, but is int64",
        ),
        (ATTENTION, (HEAD, HEAD, HEAD), {"dropout_p": -0.1}, "dropout_p must be between 0 and 1"),
        (ATTENTION, (randn(4), HEAD, HEAD), {}, "query must have 2 or more dimensions"),
    ],
)
def test_a_wrong_argument_is_named(name, args, options, message):
    with pytest.raises((RuntimeError, ValueError, IndexError), match=f"^{name}: .*{re.escape(message)}"):
        getattr(imbrex.functional, name)(*args, **options)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("name", "args", "reason"),
    [
        ("linear", (randn(3, 4).double(), randn(5, 4).double()), "float64"),
        ("linear", (randn(3, 4), randn(4)), "vector"),
        ("linear", (randn(3, 4).as_subclass(Tagged), randn(5, 4)), "Tagged"),
        ("linear", (randn(3, 4, device="meta"), randn(5, 4, device="meta")), "device meta"),
        ("matmul", (torch.eye(3).to_sparse(), randn(3, 4)), "sparse"),
        ("add", (randn(3), torch.arange(3)), "different types"),
        ("gelu", (randn([2] * 9),), "dimensions"),
        ("cross_entropy", (randn(3, 4), randn(3, 4).softmax(1)), "probabilities"),
    ],
)
def test_what_has_no_kernel_goes_to_stock(name, args, reason):
    with imbrex.profile() as profile:
        got = getattr(imbrex.functional, name)(*args)
    torch.testing.assert_close(got, (getattr(F, name, None) or getattr(torch, name))(*args), rtol=0, atol=0)
    assert (profile.native, profile.fallback) == ({}, {name: 1})
    assert reason in str(profile)


def test_a_tensor_whose_storage_was_freed_is_refused():
    x = randn(3, 4)
    x.untyped_storage().resize_(0)
    with pytest.raises((TypeError, RuntimeError)):
        imbrex.functional.gelu(x)


def test_lazily_negated_tensors_are_read_as_their_values():
    x = torch.randn(5, dtype=torch.complex64).conj().imag
    torch.testing.assert_close(imbrex.functional.gelu(x), F.gelu(x.clone()))


def test_the_default_type_does_not_matter():
    x = randn(300, 300)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(imbrex.functional.add(x, 1.0), x + 1)
    finally:
        torch.set_default_dtype(torch.float32)
