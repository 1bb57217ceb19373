"""The folder of `--out`.

The state file holds all that a run needs to go on, the weights too, so replacing that one file commits a checkpoint.
The model's files, which Transformers loads, follow it. No file is replaced until all the new ones are on the disk.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from imbrex._cli.errors import UsageError

FORMAT = 1
STATE = "training_state.safetensors"
_MODEL_FILES = "config.json", "preprocessor_config.json", "model.safetensors"
_UNFINISHED = ".imbrex-unfinished"


@dataclass
class Settings:
    """What the command line chose."""

    data: str | None
    model: str
    epochs: int
    seed: int
    precision: str


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0
    images: int = 0  # in all
    epoch_loss: float = 0  # summed over the images of the epoch so far
    epoch_images: int = 0


@dataclass
class Record:
    settings: Settings
    progress: Progress
    fingerprint: str  # of the data
    machine: str  # what else the bits depend on
    config: dict[str, Any]
    recipe: dict[str, Any]
    unreadable: list[int]


def _lock(handle: int, folder: Path) -> None:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"another run is writing to {folder}") from None
    except OSError:
        pass  # some network file systems have no locks


@contextmanager
def claimed(folder: Path, resumes: bool) -> Iterator[None]:
    """For one run at a time. It never replaces the work of another."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"{folder} cannot be written: {cause}") from error
    try:
        _lock(handle, folder)
        if not os.access(folder, os.W_OK):
            raise UsageError(f"{folder} cannot be written: permission denied")
        if (folder / STATE).exists() and not resumes:
            raise UsageError(f"{folder} holds a run already: add --resume to go on with it, or choose another folder")
        if not (folder / STATE).exists() and (others := [name for name in _MODEL_FILES if (folder / name).exists()]):
            raise UsageError(
                f"{folder} holds a {others[0]} but no {STATE}, and it would be replaced: choose another folder"
            )
        yield
    finally:
        os.close(handle)


def read_record(folder: Path) -> Record | None:
    path = folder / STATE
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        if int(metadata["imbrex_format"]) > FORMAT:
            raise UsageError(
                f"{path} has format {metadata['imbrex_format']}, from a later imbrex. This one reads {FORMAT}"
            )
        stored = json.loads(metadata["record"])
        return Record(
            **stored | {"settings": Settings(**stored["settings"]), "progress": Progress(**stored["progress"])}
        )
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def read_tensors(folder: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(folder / STATE)


def _flush(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def save(folder: Path, record: Record, tensors: dict[str, Tensor], write_model: Callable[[Path], None]) -> None:
    unfinished = folder / _UNFINISHED
    try:
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        metadata = {"imbrex_format": str(FORMAT), "record": json.dumps(asdict(record))}
        safetensors.torch.save_file(tensors, unfinished / STATE, metadata)
        write_model(unfinished)
        for name in STATE, *_MODEL_FILES:
            shutil.copymode(
                unfinished / "config.json", unfinished / name
            )  # safetensors are written for the owner alone
            _flush(unfinished / name)
        for name in STATE, *_MODEL_FILES:
            (unfinished / name).replace(folder / name)
        _flush(folder)
    except (OSError, safetensors.SafetensorError) as error:
        kept = ". The last checkpoint is whole, and --resume goes on from it" if (folder / STATE).exists() else ""
        raise UsageError(f"{folder} cannot be written: {getattr(error, 'strerror', None) or error}{kept}") from error
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
