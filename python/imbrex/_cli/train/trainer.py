"""One run of training a Vision Transformer. Each step follows from the seed, its number and the state before it."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn
from tqdm import tqdm

import imbrex
from imbrex._cli.train.checkpoint import Progress, Settings
from imbrex._cli.train.data import Dataset
from imbrex._cli.train.recipe import Recipe

_MOMENTS = "step", "exp_avg", "exp_avg_sq"


@dataclass
class Result:
    test_accuracy: float | None  # if any image was left for the test
    images_per_second: float
    seconds: float
    loss: float


def rank_and_ranks() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def sum_over_ranks(*values: float) -> list[float]:
    totals = torch.tensor(values, dtype=torch.float64)
    if distributed.is_initialized():
        distributed.all_reduce(totals)
    return totals.tolist()


class Trainer:
    def __init__(self, model: Any, recipe: Recipe, data: Dataset, settings: Settings, with_imbrex: bool) -> None:
        self.model, self.recipe, self.data, self.settings = model, recipe, data, settings
        self.name = "imbrex" if with_imbrex else "stock"
        self.progress = Progress()
        self._rank, self._ranks = rank_and_ranks()
        self._steps_per_epoch = math.ceil(len(data.train.labels) / recipe.batch)
        self.steps = settings.epochs * self._steps_per_epoch
        if with_imbrex:
            imbrex.optimize(model)
        self._optimizer = (imbrex.optim.AdamW if with_imbrex else torch.optim.AdamW)(model.parameters(), fused=True)

    def tensors(self) -> dict[str, Tensor]:
        found = {f"weights/{name}": tensor.contiguous() for name, tensor in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            found |= {f"{key}/{name}": value for key, value in self._optimizer.state.get(parameter, {}).items()}
        return found

    def restore(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        self.progress = progress
        self.model.load_state_dict({name: tensors[f"weights/{name}"] for name in self.model.state_dict()})
        for name, parameter in self.model.named_parameters():
            if f"step/{name}" in tensors:
                self._optimizer.state[parameter] = {key: tensors[f"{key}/{name}"].clone() for key in _MOMENTS}

    def run(self) -> Result:
        """Takes the steps that are left, and then the test."""
        self.train()
        progress = self.progress
        loss = progress.epoch_loss / max(progress.epoch_images, 1)
        return Result(self._test_accuracy(), progress.images / progress.seconds, progress.seconds, loss)

    def train(self, after_step: Callable[["Trainer", bool], None] | None = None) -> None:
        """`after_step` is also told whether an epoch has ended."""
        if self.progress.step == self.steps:
            return
        schedule, model, progress = self._schedule(), self._on_all_ranks(), self.progress
        options: dict[str, Any] = {"unit": "step", "disable": self._rank > 0, "mininterval": 0.5}
        with tqdm(total=self.steps, initial=progress.step, desc=self.name, **options) as bar:
            for batch in self._batches():
                start = time.perf_counter()
                if progress.step % self._steps_per_epoch == 0:
                    progress.epoch_loss = progress.epoch_images = 0
                loss, images = sum_over_ranks(*self._step(model, batch))
                schedule.step()
                progress.step += 1
                progress.images += int(images)
                progress.epoch_images += int(images)
                progress.epoch_loss += loss
                progress.seconds += time.perf_counter() - start
                bar.set_postfix_str(f"loss {loss / max(images, 1):.3f}", refresh=False)
                bar.update()
                if after_step is not None:
                    after_step(self, progress.step % self._steps_per_epoch == 0)

    def _schedule(self) -> torch.optim.lr_scheduler.LRScheduler:
        # It divides by zero if a phase has no length, as in a run of a few steps.
        steps = max(self.steps, 4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(self._optimizer, self.recipe.peak_rate, total_steps=steps)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimiser has not stepped yet
            for _ in range(self.progress.step):
                schedule.step()
        return schedule

    def _on_all_ranks(self) -> nn.Module:
        model: nn.Module = self.model.train()
        if distributed.is_initialized():
            model = nn.parallel.DistributedDataParallel(model)
            # DDP sums its first gradients in another order than the rest, which would tell where a run was resumed.
            self._logits(model, self._blank()).sum().backward()
        return model

    def _batches(self) -> Iterator[Tensor]:
        shuffler = torch.Generator().manual_seed(self.settings.seed)
        for epoch in range(self.settings.epochs):
            batches = torch.randperm(len(self.data.train.labels), generator=shuffler).split(self.recipe.batch)
            yield from batches[max(0, self.progress.step - epoch * self._steps_per_epoch) :]

    def _blank(self) -> Tensor:
        return torch.zeros(1, self.recipe.channels, self.recipe.side, self.recipe.side)

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        logits: Tensor = model(self.recipe.pixels(images)).logits
        return logits

    def _step(self, model: nn.Module, batch: Tensor) -> tuple[float, int]:
        """Returns this rank's sum of losses, and its number of images."""
        images, labels = self.data.batch(self.data.train, batch[self._rank :: self._ranks], self.recipe.side)
        count = len(labels)
        if count == 0:  # a rank with no images must still take part
            images, labels = self._blank(), torch.zeros(1, dtype=torch.int64)
        draw = self.progress.step * self._ranks + self._rank
        torch.default_generator.manual_seed((self.settings.seed + 0x9E3779B1 * (draw + 1)) % 2**32)  # for dropout
        cross_entropy = imbrex.functional.cross_entropy if self.name == "imbrex" else F.cross_entropy
        loss = cross_entropy(self._logits(model, images), labels)
        self._optimizer.zero_grad()
        (loss * (count * self._ranks / len(batch))).backward()  # DDP averages
        self._optimizer.step()
        return loss.item() * count, count

    def _test_accuracy(self) -> float | None:
        self.model.eval()
        correct, count = 0, 0
        with torch.no_grad():
            for batch in torch.arange(len(self.data.test.labels)).split(4 * self.recipe.batch)[
                self._rank :: self._ranks
            ]:
                images, labels = self.data.batch(self.data.test, batch, self.recipe.side)
                correct += int((self._logits(self.model, images).argmax(1) == labels).sum()) if len(labels) else 0
                count += len(labels)
        all_correct, all_count = sum_over_ranks(correct, count)
        return all_correct / all_count if all_count else None
