"""Loads Llama 3 8B's shape in 4 bits from a bf16 checkpoint of random weights, and takes LoRA steps on it.

It prints the speed and the peak of resident memory, in which the mapped pages of files count too. The checkpoint takes
16 GB of disk. It is written to FOLDER unless it is there already, and it is left there.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import imbrex
import peft
import safetensors.torch
import torch
import transformers
from imbrex._cli.activation_checkpointing import enable_checkpointing

SHAPE: dict[str, Any] = {
    "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False,
}  # fmt: skip
TOKENS = 512


def write(folder: Path, layers: int) -> None:
    """Writes a file for each layer, so that the model is never in memory. The weights repeat one run of noise."""
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers, dtype=torch.bfloat16)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).state_dict().items()}
    noise = (torch.randn((1 << 22) + 1) / 50).bfloat16()
    files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in shapes}

    def values(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)

    folder.mkdir(parents=True, exist_ok=True)
    for file in dict.fromkeys(files.values()):
        shard = {name: values(shapes[name]) for name in shapes if files[name] == file}
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.save_pretrained(folder)


def report(stage: str, start: float, tokens: int = 0) -> None:
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    speed = f", {tokens / seconds:.1f} tokens a second" if tokens else ""
    print(f"{stage}: {seconds:.1f} s{speed}, and a peak of {peak:.2f} GB so far", flush=True)


def train(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    config = imbrex.QuantizationConfig(bits=4, embeddings=args.tables, output_layer=args.tables)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.folder, dtype=args.dtype, quantization_config=config)
    report(f"Loaded {model.num_parameters() / 1e9:.2f}B parameters", start)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    enable_checkpointing(model.train())
    imbrex.optimize(model, precision=args.precision, fuse_loss=args.fuse_loss)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-4)
    ids = torch.randint(SHAPE["vocab_size"], (1, TOKENS))
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        report(f"Step {step}, with a loss of {loss.item():.2f}", start, TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=32, help="of a checkpoint that has yet to be written")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--dtype", default="auto", help="for from_pretrained")
    parser.add_argument("--precision", help="for optimize")
    parser.add_argument("--fuse-loss", action="store_true")
    parser.add_argument("--tables", action="store_true", help="quantise the embeddings and the output layer too")
    parser.add_argument("--write", action="store_true", help="only write the checkpoint")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.write:
        return write(args.folder, args.layers)
    if not (args.folder / "config.json").exists():  # Another process writes it, so that its peak is not ours.
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--write"], check=True)
    return train(args)


if __name__ == "__main__":
    main()
