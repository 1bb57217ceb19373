"""Pretrained models against stock PyTorch. These download about 2 GB, so `make test-pretrained` runs them apart."""

import copy
import statistics
from pydoc_data.topics import topics

import imbrex
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from imbrex._runtime.precision import matmul_precision
from sklearn.datasets import load_sample_images
from torch.utils._python_dispatch import TorchDispatchMode

PARAGRAPHS = [" ".join(part.split()) for part in "\n\n".join(topics.values()).split("\n\n") if len(part.split()) > 12]


def photographs():
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2)
    return F.interpolate(images / 127.5 - 1, 224, mode="area")


def relative_error(got, expected):
    return ((got - expected).double().norm() / expected.double().norm()).item()


@pytest.mark.parametrize(
    "load",
    [
        lambda: transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        lambda: timm.create_model("vit_small_patch16_224"),
    ],
    ids=["vit-base", "timm, with random weights"],
)
def test_a_vit_has_stocks_logits_and_gradients(load):
    """Stock runs in float64: in float32, its own gradients are 1.5e-4 off on some CPUs."""

    def results(model, dtype):
        output = model.to(dtype)(photographs().to(dtype))
        logits = getattr(output, "logits", output)
        F.cross_entropy(logits, torch.tensor([3, 985])).backward()
        return logits, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    model = load().eval()
    expected = results(copy.deepcopy(model), torch.float64)
    with imbrex.profile() as profile:
        errors = list(map(relative_error, results(imbrex.optimize(model), torch.float32), expected))
    print("errors of the logits and the gradients:", errors)
    assert profile.native["linear"] >= 48
    assert max(errors) < 1e-4


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM),
        ("openai-community/gpt2", transformers.AutoModelForCausalLM),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_a_language_model_follows_stocks_loss(name, kind):
    def losses(model, adamw):
        optimizer, curve = adamw(model.parameters(), lr=2e-5), []
        for step in range(20):
            text = tokenizer(PARAGRAPHS[2 * step :][:2], padding=True, truncation=True, max_length=96)
            batch = {key: torch.tensor(text[key]) for key in ("input_ids", "attention_mask")}
            optimizer.zero_grad()
            loss = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        return torch.tensor(curve)

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name).eval()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    expected = losses(copy.deepcopy(model), torch.optim.AdamW)
    with imbrex.profile() as profile:
        error = (losses(imbrex.optimize(model), imbrex.optim.AdamW) / expected - 1).abs().max().item()
    print("worst error of the loss:", error)
    assert profile.native["linear"] > 0
    assert error < 1e-3


class SimulatedTF32(TorchDispatchMode):
    """Rounds the operands of linear layers' products to TF32's 11 bits. Attention stays in fp32, as imbrex's does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            rounded = [((t.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for t in args[-2:]]
            args = *args[:-2], *rounded
        return func(*args, **kwargs or {})


def vit_on_photographs():
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, {"pixel_values": photographs(), "labels": torch.tensor([3, 985])}


def gpt2_on_text():
    name = "openai-community/gpt2"
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(name)(" ".join(PARAGRAPHS[:12])).input_ids[:384]])
    return transformers.AutoModelForCausalLM.from_pretrained(name), {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("load", [vit_on_photographs, gpt2_on_text])
def test_high_precision_is_no_worse_than_tf32(load):
    def gradients(model, dtype=torch.float32):
        model = copy.deepcopy(model).to(dtype).eval()
        model(**{key: t.to(dtype) if t.is_floating_point() else t for key, t in batch.items()}).loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    model, batch = load()
    exact = gradients(model, torch.float64)
    with SimulatedTF32():
        tf32_error = relative_error(gradients(model), exact)
    with matmul_precision("high"), imbrex.profile() as profile:
        error = relative_error(gradients(imbrex.optimize(model)), exact)
    print(f"error {error:.2e}, TF32's {tf32_error:.2e}, share of blocks in fp32: {profile.guarded_share}")
    assert error <= tf32_error
    assert (profile.guarded_share or 0) < 0.1


def text_batches(name):
    """Of two sequences of 128 tokens. For a masked model, 15% of them are hidden."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
    rows, generator = ids.unfold(0, 128, 128), torch.Generator().manual_seed(0)
    for batch in rows[torch.randperm(len(rows), generator=generator)].split(2):
        if tokenizer.mask_token_id is None:
            yield {"input_ids": batch, "labels": batch}
        else:
            hidden = torch.rand(batch.shape, generator=generator) < 0.15
            masked = batch.masked_fill(hidden, tokenizer.mask_token_id)
            yield {"input_ids": masked, "labels": batch.masked_fill(~hidden, -100)}


@pytest.mark.parametrize(
    ("name", "kind", "bound"),
    [
        ("HuggingFaceTB/SmolLM2-135M", transformers.AutoModelForCausalLM, 0.06),
        ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, 0.05),
        ("openai-community/gpt2", transformers.AutoModelForCausalLM, 0.03),
    ],
)
def test_int8_gradients_are_close_to_fp32s(name, kind, bound, monkeypatch):
    def gradients(model, batch):
        model.zero_grad()
        model(**batch).loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])

    monkeypatch.setenv("IMBREX_FORCE", "1")
    stock = kind.from_pretrained(name, dtype=torch.float32).eval()
    ours, batches = imbrex.optimize(copy.deepcopy(stock), precision="int8"), list(text_batches(name))[8:12]
    with imbrex.profile() as profile:
        errors = [relative_error(gradients(ours, batch), gradients(stock, batch)) for batch in batches]
    print(f"median error {statistics.median(errors):.3f}, share in int8 {profile.int8_share:.3f}")
    assert statistics.median(errors) <= bound
    assert profile.int8_share > 0.9
