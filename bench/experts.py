"""Times a training step of small mixtures of experts, stock and optimised in turn."""

import copy
import time
from statistics import median
from typing import Any

import imbrex
import torch
import transformers

SIZES = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2}
SHARED = SIZES | {"head_dim": 64, "vocab_size": 8192, "num_experts_per_tok": 4, "use_cache": False}
CONFIGS = {
    "Qwen3-MoE": transformers.Qwen3MoeConfig(**SHARED, num_experts=16, moe_intermediate_size=256),
    "gpt-oss": transformers.GptOssConfig(**SHARED, num_local_experts=16, intermediate_size=256),
}
ROUNDS = 9


def seconds_of_step(model: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> float:
    start = time.perf_counter()
    optimizer.zero_grad()
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        stock, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(8192, (2, 512))
        contestants = {"stock": (stock, torch.optim.AdamW(stock.parameters(), 1e-5, fused=True))}
        for label, options in ("optimize", {}), ("compile=True, fuse_loss=True", {"compile": True, "fuse_loss": True}):
            model = imbrex.optimize(copy.deepcopy(stock), **options)
            contestants[label] = model, imbrex.optim.AdamW(model.parameters(), 1e-5)
        rounds = [{label: seconds_of_step(*pair, ids) for label, pair in contestants.items()} for _ in range(ROUNDS)]
        for label in contestants:
            seconds, ratio = median(r[label] for r in rounds[2:]), median(r["stock"] / r[label] for r in rounds[2:])
            print(f"{name:10} {label:30} {seconds * 1e3:7.0f} ms {ratio:5.2f}x")


if __name__ == "__main__":
    main()
