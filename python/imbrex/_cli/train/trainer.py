"""Trains a Vision Transformer. Each step follows from the seed, its number and the state before it."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn

import imbrex
from imbrex._cli.train.data import DataLost, Dataset
from imbrex._cli.train.recipe import Recipe
from imbrex._cli.train.run_folder import Progress, Settings

_MOMENTS = "step", "exp_avg", "exp_avg_sq"


@dataclass
class Result:
    test_accuracy: float | None  # It is None if no image was left for the test.
    images_per_second: float
    seconds: float  # It counts only the steps.
    loss: float
    warm_up_seconds: float  # The warm-up comes before the steps.


def rank_and_ranks() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def sum_over_ranks(*values: float) -> list[float]:
    totals = torch.tensor(values, dtype=torch.float64)
    if distributed.is_initialized():
        distributed.all_reduce(totals)
    return totals.tolist()


@contextmanager
def _reading_together() -> Iterator[None]:
    """Makes all the ranks stop at the same point if one of them loses its images."""
    lost = None
    try:
        yield
    except DataLost as error:
        lost = error
    if sum_over_ranks(lost is not None)[0]:
        raise lost or DataLost("another rank can no longer read its images")


class Trainer:
    def __init__(self, model: Any, recipe: Recipe, data: Dataset, settings: Settings, with_imbrex: bool) -> None:
        self.model, self.recipe, self.data, self.settings = model, recipe, data, settings
        self.name = "imbrex" if with_imbrex else "stock"
        self.progress, self._warm_up_seconds = Progress(), 0.0
        self._rank, self._ranks = rank_and_ranks()
        self._steps_per_epoch = math.ceil(len(data.train.labels) / recipe.batch)
        self.steps = settings.epochs * self._steps_per_epoch
        if with_imbrex:
            imbrex.optimize(model, compile=True, precision=settings.precision)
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

    def start(self) -> None:
        """Does what is done once, such as tracing the blocks, so that the steps' times hold none of it."""
        if self.progress.step == self.steps:
            return
        start = time.perf_counter()
        self._rates, self._remaining = self._schedule(), self._batches()
        self._replica = self.model.train()
        if distributed.is_initialized():
            self._replica = nn.parallel.DistributedDataParallel(self.model)
        # Each size of batch is met in a fixed order, and DDP sums its first gradients in another order than the rest.
        # Either would otherwise tell where a run was resumed.
        count, batch = len(self.data.train.labels), self.recipe.batch
        for size in dict.fromkeys([min(count, batch), count % batch or batch]):
            self._logits(self._replica, self._blank(len(range(size)[self._rank :: self._ranks]) or 1)).sum().backward()
        self._warm_up_seconds = time.perf_counter() - start

    @property
    def has_ended_epoch(self) -> bool:
        return self.progress.step % self._steps_per_epoch == 0

    def step(self) -> float:
        """Takes the next step, and returns its mean loss."""
        start, progress = time.perf_counter(), self.progress
        loss, images = self._step(next(self._remaining))
        self._rates.step()
        if self.has_ended_epoch:
            progress.epoch_loss = progress.epoch_images = 0
        progress.step += 1
        progress.images += images
        progress.epoch_images += images
        progress.epoch_loss += loss
        progress.seconds += time.perf_counter() - start
        return loss / max(images, 1)

    def result(self) -> Result:
        """Measures the accuracy on the test images, and returns it with the run's other figures."""
        progress = self.progress
        loss, speed = progress.epoch_loss / max(progress.epoch_images, 1), progress.images / progress.seconds
        return Result(self._test_accuracy(), speed, progress.seconds, loss, self._warm_up_seconds)

    def _schedule(self) -> torch.optim.lr_scheduler.LRScheduler:
        # OneCycleLR divides by zero if a phase has no length, as in a run of a few steps.
        steps = max(self.steps, 4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(self._optimizer, self.recipe.peak_rate, total_steps=steps)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It would warn that the optimiser has not stepped yet.
            for _ in range(self.progress.step):
                schedule.step()
        return schedule

    def _batches(self) -> Iterator[Tensor]:
        shuffler = torch.Generator().manual_seed(self.settings.seed)
        for epoch in range(self.settings.epochs):
            batches = torch.randperm(len(self.data.train.labels), generator=shuffler).split(self.recipe.batch)
            yield from batches[max(0, self.progress.step - epoch * self._steps_per_epoch) :]

    def _blank(self, count: int) -> Tensor:
        return torch.zeros(count, self.recipe.channels, self.recipe.side, self.recipe.side)

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        logits: Tensor = model(self.recipe.pixels(images)).logits
        return logits

    def _step(self, batch: Tensor) -> tuple[float, int]:
        """Returns the sum of the losses, and the number of images, over all ranks."""
        with _reading_together():
            images, labels = self.data.batch(self.data.train, batch[self._rank :: self._ranks], self.recipe.side)
        count = len(labels)
        if count == 0:  # A rank with no images must still take part.
            images, labels = self._blank(1), torch.zeros(1, dtype=torch.int64)
        draw = self.progress.step * self._ranks + self._rank
        # This seeds dropout.
        torch.default_generator.manual_seed((self.settings.seed + 0x9E3779B1 * (draw + 1)) % 2**32)
        cross_entropy = imbrex.functional.cross_entropy if self.name == "imbrex" else F.cross_entropy
        loss = cross_entropy(self._logits(self._replica, images), labels)
        self._optimizer.zero_grad()
        (loss * (count * self._ranks / len(batch))).backward()  # DDP divides the sum by the number of ranks.
        total_loss, total_count = sum_over_ranks(loss.item() * count, count)
        if total_count == 0:
            self._optimizer.zero_grad()  # Otherwise momentum and decay would still move the weights.
        self._optimizer.step()
        return total_loss, int(total_count)

    def _test_accuracy(self) -> float | None:
        self.model.eval()
        correct, count = 0, 0
        with torch.no_grad(), _reading_together():
            for batch in torch.arange(len(self.data.test.labels)).split(4 * self.recipe.batch)[
                self._rank :: self._ranks
            ]:
                images, labels = self.data.batch(self.data.test, batch, self.recipe.side)
                correct += int((self._logits(self.model, images).argmax(1) == labels).sum()) if len(labels) else 0
                count += len(labels)
        all_correct, all_count = sum_over_ranks(correct, count)
        return all_correct / all_count if all_count else None
