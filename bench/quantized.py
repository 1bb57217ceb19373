"""Quantised weights: the peak memory of LoRA on a 1.5B Llama shape, and the speed of decoding."""

import argparse
import copy
import resource
import subprocess
import sys
import tempfile
import time
from statistics import median

import imbrex
import peft
import torch
import transformers

LLAMA = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=20,
    num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True, use_cache=False,
)  # fmt: skip


def save(folder: str) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(LLAMA, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 20) / 50
    for weight in model.requires_grad_(False).parameters():
        weight.view(-1).copy_(noise.repeat(-(-weight.numel() >> 20) + 1)[: weight.numel()])
    print(f"{model.num_parameters() / 1e9:.2f}B parameters")
    model.save_pretrained(folder)


def step(folder: str) -> None:
    def report(stage: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"{stage}: {time.perf_counter() - start:.1f} s from the start, and a peak of {peak:.2f} GB", flush=True)

    start = time.perf_counter()
    model = imbrex.quantize(transformers.AutoModelForCausalLM.from_pretrained(folder), bits=4)
    report("Loaded and quantised")
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    imbrex.optimize(model.train(), compile=True, fuse_loss=True).gradient_checkpointing_enable()
    optimizer = imbrex.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    ids = torch.randint(LLAMA.vocab_size, (1, 512))
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    report("A checkpointed step on 512 tokens")


def memory(_: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for job in "save", "step":  # each in a process with a peak of its own
            subprocess.run([sys.executable, __file__, job, folder], check=True)


def decode(_: str) -> None:
    stock = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    models = {"fp32": stock} | {f"{bits} bits": imbrex.quantize(copy.deepcopy(stock), bits) for bits in (8, 4)}

    def seconds(model: transformers.PreTrainedModel, ids: torch.Tensor) -> float:
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=24, max_new_tokens=24, do_sample=False)
        return time.perf_counter() - start

    for batch in 1, 8:
        ids = torch.randint(100, 10000, (batch, 8))
        rounds = [{name: seconds(model, ids) for name, model in models.items()} for _ in range(5)]
        print(f"Batch {batch}:", *(f"{name} {median(r['fp32'] / r[name] for r in rounds):.2f}x" for name in models))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (memory, decode, save, step)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs, help="memory runs save and then step")
    parser.add_argument("folder", nargs="?", default="")
    args = parser.parse_args()
    jobs[args.job](args.folder)
