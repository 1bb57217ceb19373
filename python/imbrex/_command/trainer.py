"""One run of training a small Vision Transformer."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, distributed, nn
from tqdm import tqdm

import imbrex
from imbrex._command.data import Dataset

BATCH = 128  # over all ranks together
PEAK_RATE = 1e-3
GRID = 4  # patches along an image's longer side


@dataclass
class Result:
    test_accuracy: float
    images_per_second: float
    seconds: float
    loss: float


class Trainer:
    def __init__(self, data: Dataset, seed: int, with_imbrex: bool) -> None:
        self.data, self.name = data, "imbrex" if with_imbrex else "stock"
        self.rank, self.ranks = (
            (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        )
        channels, height, width = data.train.images.shape[1:]
        patch = math.ceil(max(height, width) / GRID)
        self.padding = 0, GRID * patch - width, 0, GRID * patch - height
        settings: dict[str, Any] = {
            "hidden_size": 128,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "intermediate_size": 256,
            "initializer_range": 0.05,
            "image_size": GRID * patch,
            "patch_size": patch,
            "num_channels": channels,
            "num_labels": data.classes,
        }
        torch.manual_seed(seed)
        self.shuffler = torch.Generator().manual_seed(seed)
        self.model: nn.Module = transformers.ViTForImageClassification(transformers.ViTConfig(**settings))
        if with_imbrex:
            imbrex.optimize(self.model)
        adamw = imbrex.optim.AdamW if with_imbrex else torch.optim.AdamW
        self.optimizer = adamw(self.model.parameters(), fused=True)

    def run(self, epochs: int) -> Result:
        count = len(self.data.train.labels)
        steps = epochs * math.ceil(count / BATCH)
        # It divides by zero if a phase has no length, as in a run of a few steps.
        schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, PEAK_RATE, total_steps=max(steps, 4))
        model = nn.parallel.DistributedDataParallel(self.model) if distributed.is_initialized() else self.model
        model.train()
        start, loss = time.perf_counter(), 0.0
        with tqdm(total=steps, desc=self.name, unit="step", disable=self.rank > 0, mininterval=0.5) as progress:
            for _ in range(epochs):
                total = 0.0
                for batch in torch.randperm(count, generator=self.shuffler).split(BATCH):
                    loss = self._step(model, batch)
                    total += loss * len(batch)
                    schedule.step()
                    progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                    progress.update()
                loss = self._sum_over_ranks(total) / self.ranks / count
        seconds = time.perf_counter() - start
        return Result(self._test_accuracy(), epochs * count / seconds, seconds, loss)

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        logits: Tensor = model(F.pad(self.data.normalised(images), self.padding)).logits
        return logits

    def _step(self, model: nn.Module, batch: Tensor) -> float:
        own = batch[self.rank :: self.ranks]
        # DDP averages the ranks' gradients. A rank that a short batch leaves empty must still take part.
        own, weight = (own, len(own) * self.ranks / len(batch)) if len(own) else (batch[:1], 0.0)
        cross_entropy = imbrex.functional.cross_entropy if self.name == "imbrex" else F.cross_entropy
        loss = cross_entropy(self._logits(model, self.data.train.images[own]), self.data.train.labels[own]) * weight
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return float(loss.item())

    def _test_accuracy(self) -> float:
        images, labels = self.data.test
        self.model.eval()
        correct = 0
        with torch.no_grad():
            for batch in torch.arange(len(labels)).split(4 * BATCH)[self.rank :: self.ranks]:
                correct += int((self._logits(self.model, images[batch]).argmax(1) == labels[batch]).sum())
        return self._sum_over_ranks(correct) / len(labels)

    def _sum_over_ranks(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        if self.ranks > 1:
            distributed.all_reduce(total)
        return total.item()
