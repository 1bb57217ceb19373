"""With no promise, padding is computed if the model's code can reach an extension, and skipped if it cannot."""

import copy
from collections import UserDict, deque
from contextvars import ContextVar
from functools import cache, partial, partialmethod, reduce
from types import SimpleNamespace

import imbrex
import models
import numpy as np
import peft
import pytest
import torch
import transformers
import tvm_ffi
from padded_blocks import REAL, Model, first_position, forget_calls, skips
from torch import nn


@pytest.fixture(scope="module")
def traced_models():
    """All tests share these models, so that the block is traced only once."""
    torch.manual_seed(0)
    whole = imbrex.optimize(Model())
    return whole, imbrex.optimize(copy.deepcopy(whole), compile=True)


@pytest.fixture
def pair(traced_models):
    forget_calls(traced_models)
    return traced_models


class Slotted:
    __slots__ = ("wrap",)


class Delegating:
    @property
    def library(self):
        return tvm_ffi.core

    def __getattr__(self, name):
        return getattr(KERNELS.inner, name)


def find_kernel():
    return tvm_ffi.core.from_dlpack


KERNELS = SimpleNamespace(
    by_name={"wrap": partial(find_kernel())},
    path="core.from_dlpack",
    inner=SimpleNamespace(wrap=find_kernel()),
    slotted=Slotted(),
    cached=cache(find_kernel),
    queued=deque([find_kernel()]),
    many=[1] * 500 + [find_kernel()],
    to_capsule=partial(torch.utils.dlpack.to_dlpack),
    registry=UserDict(first=find_kernel()),
    decorated=torch.no_grad()(find_kernel()),
    layers=nn.Sequential(nn.Identity()),
    variable=ContextVar("kernel", default=tvm_ffi.from_dlpack),
)
KERNELS.slotted.wrap = KERNELS.layers[0].forward = KERNELS.cached()  # This call also fills the cache.

# Each gives an object that shares a tensor's memory. All but the last go through Cython.
LENDERS = {
    "by name": lambda x: tvm_ffi.from_dlpack(x),
    "in a dict": lambda x: KERNELS.by_name["wrap"](x),
    "in a deque": lambda x: KERNELS.queued[0](x),
    "in a long list": lambda x: KERNELS.many[-1](x),
    "in a slot": lambda x: KERNELS.slotted.wrap(x),
    "by a computed name": lambda x: getattr(tvm_ffi.core, "_".join(["from", "dlpack"]))(x),
    "by a dotted path": lambda x: reduce(getattr, KERNELS.path.split("."), tvm_ffi)(x),
    "among the globals": lambda x: globals()["KERNELS"].inner.wrap(x),
    "delegated": lambda x: Delegating().wrap(x),
    "from a cached function": lambda x: KERNELS.cached()(x),
    "by a literal name": lambda x: getattr(KERNELS.inner, "wrap", None)(x),
    "from a module that a property gives": lambda x: Delegating().library.from_dlpack(x),
    "from a registry": lambda x: KERNELS.registry["first"](x),
    "from a context variable": lambda x: KERNELS.variable.get()(x),
    "under a decorator": lambda x: KERNELS.decorated(x),
    "as the forward of a module": lambda x: KERNELS.layers(x),
    "a C function in a partial": lambda x: KERNELS.to_capsule(x),
}


@pytest.mark.parametrize("lender", LENDERS.values(), ids=LENDERS)
def test_a_read_that_no_profile_function_is_told_of(pair, lender):
    def reader(model, hidden, real):
        return hidden[:, 0] * torch.from_dlpack(lender(hidden.detach()))[..., 0].mean()

    skips(pair, REAL, first_position)
    assert skips(pair, REAL, first_position)
    assert [skips(pair, REAL, reader) for _ in range(3)] == [False] * 3


class Proxy:
    @property
    def __dict__(self):
        raise RuntimeError("The search has run a property")

    __call__ = partialmethod(print)


@pytest.mark.parametrize(("words", "is_searched"), [(100, True), (50_000, False)])
def test_ordinary_objects_leave_the_padding_skipped_unless_they_are_too_many(pair, words, is_searched):
    def head(model, hidden, real):
        return getattr(model, "OUT".lower())(hidden[:, 0]) * len(held) * np.random.default_rng(0).random()

    held = [Proxy(), transformers.BertConfig(), {str(number): number for number in range(words)}]
    assert [skips(pair, REAL, head) for _ in range(2)] == [False, is_searched]


def test_peft_and_a_real_tokeniser_leave_the_padding_skipped(tmp_path):
    config = transformers.BertConfig(**models.SIZES, vocab_size=258)
    models.save_with_tokenizer(transformers.BertForSequenceClassification(config), tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    model.tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    batch = model.tokenizer(["Why?", "Why not? " * 2], padding=True, return_tensors="pt")
    model = imbrex.optimize(peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")), compile=True)
    with imbrex.profile() as profile:
        for _ in range(2):
            model(**batch)
    assert "\nskip_padding" in str(profile)


class ReadingLater(Model):
    def forward(self, x, real):
        for block in self.blocks:
            x = block(x, real)
        return x[:, 0] * torch.from_dlpack(tvm_ffi.core.from_dlpack(x.detach()))[..., 0].mean()


class FetchingFirst(Model):
    """The extension is in no variable while the blocks run."""

    def forward(self, x, real):
        lent = find_kernel()((x := self.blocks[1](self.blocks[0](x, real), real)).detach())
        return x[:, 0] * torch.from_dlpack(lent)[..., 0].mean()


class KeepingItsArguments(Model):
    """To read a running function's variables changes the dict that `locals` gave it."""

    def forward(self, x, real):
        given = locals()
        for block in self.blocks:
            x = block(x, real)
        return x[:, 0] + given["x"][:, 0]


@pytest.mark.parametrize("kind", [ReadingLater, FetchingFirst, KeepingItsArguments])
def test_the_function_that_calls_the_blocks_is_searched_too(kind):
    whole = imbrex.optimize(kind())
    pair = whole, imbrex.optimize(copy.deepcopy(whole), compile=True)
    assert [skips(pair, REAL) for _ in range(3)] == [False] * 3
