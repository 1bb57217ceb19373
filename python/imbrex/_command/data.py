"""The images that `imbrex train` learns from."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from imbrex._command import idx
from imbrex._command.errors import UsageError


class Split(NamedTuple):
    images: Tensor  # [count, channels, height, width], of any type
    labels: Tensor


@dataclass
class Dataset:
    name: str
    train: Split
    test: Split
    classes: int
    mean: float
    deviation: float

    def normalised(self, images: Tensor) -> Tensor:
        return (images.float() - self.mean) / self.deviation


def _dataset(name: str, train: Split, test: Split) -> Dataset:
    classes, numbers = torch.cat([train.labels, test.labels]).unique(return_inverse=True)  # they need not start at 0
    if len(train.labels.unique()) < 2:
        raise UsageError(f"{name} has only one class of training images")
    train_labels, test_labels = numbers.split([len(train.labels), len(test.labels)])
    sample = train.images[:: math.ceil(len(train.images) / 10_000)].float()
    mean, deviation = sample.mean().item(), sample.std().item() or 1.0
    return Dataset(
        name, Split(train.images, train_labels), Split(test.images, test_labels), len(classes), mean, deviation
    )


def digits() -> Dataset:
    """The 1,797 handwritten digits that ship with scikit-learn. Every fifth is kept for the test."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    images, labels = torch.tensor(bunch.images).unsqueeze(1), torch.tensor(bunch.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return _dataset("digits", Split(images[~held_out], labels[~held_out]), Split(images[held_out], labels[held_out]))


def _idx_split(folder: Path, split: str) -> Split:
    images_path, labels_path = idx.find(folder, split, "images"), idx.find(folder, split, "labels")
    images, labels = idx.read(images_path), idx.read(labels_path)
    if images.dim() < 3:
        raise UsageError(f"{images_path} must hold images, but has shape {list(images.shape)}")
    if images.is_floating_point() and not images.isfinite().all():
        raise UsageError(f"{images_path} holds NaN or infinity")
    if labels.shape != images.shape[:1]:
        raise UsageError(f"{labels_path} must hold {len(images):,} labels, but has shape {list(labels.shape)}")
    if images.dim() == 3:
        return Split(images.unsqueeze(1), labels)
    channels_last = images.shape[3] < images.shape[1]
    return Split(images.permute(0, 3, 1, 2) if channels_last else images, labels)


def from_folder(folder: Path) -> Dataset:
    train, test = _idx_split(folder, "train"), _idx_split(folder, "test")
    if train.images.shape[1:] != test.images.shape[1:]:
        sizes = [list(split.images.shape[1:]) for split in (train, test)]
        raise UsageError(f"{folder} has training images of shape {sizes[0]}, but test images of shape {sizes[1]}")
    return _dataset(str(folder), train, test)
