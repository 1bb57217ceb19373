"""Loads the images that `imbrex train` learns from."""

import hashlib
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from imbrex._cli.errors import UsageError
from imbrex._cli.train import class_folders, idx, pictures


class Split(NamedTuple):
    # They are [count, channels, height, width] of any type, or files that are read as needed.
    images: Tensor | list[Path]
    labels: Tensor


class DataLost(UsageError):
    """Reports that files have gone or changed since the run began."""


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


@dataclass
class Dataset:
    name: str
    train: Split
    test: Split
    class_names: list[str]
    # The numbers count the training images first, and then the test's.
    unreadable: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        files = (path for images, _ in (self.train, self.test) if isinstance(images, list) for path in images)
        self._sizes = {path: _size(path) for path in files}  # These are the sizes that the files had at the start.

    def batch(self, split: Split, numbers: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """Returns images and labels, without those that cannot be read. Files come as squares of `side`."""
        if isinstance(split.images, Tensor):
            return split.images[numbers], split.labels[numbers]
        paths, first = split.images, 0 if split is self.train else len(self.train.labels)
        wanted = [number for number in numbers.tolist() if first + number not in self.unreadable]
        with ThreadPoolExecutor(torch.get_num_threads()) as readers:
            readings = {number: readers.submit(pictures.read, paths[number], side) for number in wanted}
        images, causes = {}, {}
        for number, reading in readings.items():
            try:
                images[number] = reading.result()
            except pictures.Unreadable as cause:
                causes[number] = cause
        self._check_for_loss({paths[number]: cause for number, cause in causes.items()}, len(wanted))
        for number, reason in causes.items():
            self.unreadable.add(first + number)
            tqdm.write(f"imbrex: skipped {paths[number]}: {reason}", file=sys.stderr)
        stacked = torch.stack(list(images.values())) if images else torch.empty(0, 3, side, side, dtype=torch.uint8)
        return stacked, split.labels[list(images)]

    def _check_for_loss(self, causes: dict[Path, pictures.Unreadable], batch: int) -> None:
        """Raises if a folder or most of a batch is lost. A bad file here and there is passed over."""
        lost = [
            path
            for path, cause in causes.items()
            if self._sizes[path] is not None and (cause.is_systems_fault or _size(path) != self._sizes[path])
        ]
        if len(lost) > max(1, batch / 2) or any(_size(path.parent) is None for path in lost):
            raise DataLost(f"the images in {self.name} can no longer be read. {lost[0]}: {causes[lost[0]]}")

    def fingerprint(self) -> str:
        """Returns a digest of the data, which stays the same if the folder moves."""
        digest = hashlib.sha256(repr(self.class_names).encode())
        for images, labels in self.train, self.test:
            digest.update(labels.numpy().tobytes())
            if isinstance(images, Tensor):
                for part in images.split(1024):
                    digest.update(part.numpy().tobytes())
            else:
                digest.update(repr([self._sizes[path] for path in images]).encode())
        return digest.hexdigest()


def _from_arrays(name: str, train: Split, test: Split) -> Dataset:
    # The labels need not start at 0.
    classes, numbers = torch.cat([train.labels, test.labels]).unique(return_inverse=True)
    if len(train.labels.unique()) < 2:
        raise UsageError(f"{name} has only one class of training images")
    train_labels, test_labels = numbers.split([len(train.labels), len(test.labels)])
    names = list(map(str, classes.tolist()))
    return Dataset(name, Split(train.images, train_labels), Split(test.images, test_labels), names)


def digits() -> Dataset:
    """Returns the 1,797 handwritten digits that ship with scikit-learn. Every fifth is kept for the test."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    images, labels = torch.tensor(bunch.images).unsqueeze(1), torch.tensor(bunch.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return _from_arrays(
        "digits", Split(images[~held_out], labels[~held_out]), Split(images[held_out], labels[held_out])
    )


def _idx_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    images_path, labels_path = idx.find(folder, split, "images"), idx.find(folder, split, "labels")
    images, labels = idx.read(images_path), idx.read(labels_path)
    if images.dim() < 3:
        raise UsageError(f"{images_path} must hold images, but has shape {list(images.shape)}")
    if images.is_floating_point() and not images.isfinite().all():
        raise UsageError(f"{images_path} holds NaN or infinity")
    if labels.shape != images.shape[:1]:
        raise UsageError(f"{labels_path} must hold {len(images):,} labels, but has shape {list(labels.shape)}")
    if images.dim() == 3:
        return images.unsqueeze(1), labels
    channels_last = images.shape[3] < images.shape[1]
    return images.permute(0, 3, 1, 2) if channels_last else images, labels


def _from_idx(folder: Path) -> Dataset:
    train, test = _idx_split(folder, "train"), _idx_split(folder, "test")
    if train[0].shape[1:] != test[0].shape[1:]:
        sizes = [list(images.shape[1:]) for images, _ in (train, test)]
        raise UsageError(f"{folder} has training images of shape {sizes[0]}, but test images of shape {sizes[1]}")
    return _from_arrays(str(folder), Split(*train), Split(*test))


def _why_none_is_readable(paths: Iterable[Path]) -> str:
    reason = ""
    for path in paths:
        try:
            pictures.read(path, 8)
            return ""
        except pictures.Unreadable as cause:
            reason = reason or f"{path}: {cause}"
    return reason


def _from_pictures(folder: Path) -> Dataset:
    def split(classes: class_folders.Classes) -> Split:
        labels = [number for number, name in enumerate(names) for _ in classes.get(name, [])]
        return Split(
            [path for name in names for path in classes.get(name, [])], torch.tensor(labels, dtype=torch.int64)
        )

    train, test = class_folders.find(folder)
    names, reasons, readable = list(train), [], 0
    pictures.prepare_reading()
    for name in names:
        reasons.append(_why_none_is_readable(train[name]))
        readable += not reasons[-1]
        if readable == 2:
            return Dataset(str(folder), split(train), split(test), names)
    raise UsageError(
        f"{folder} has fewer than two classes with an image that can be read. {next(filter(None, reasons))}"
    )


def from_folder(folder: Path) -> Dataset:
    try:
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder")
        return _from_idx(folder) if idx.is_in(folder) else _from_pictures(folder)
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}") from error
