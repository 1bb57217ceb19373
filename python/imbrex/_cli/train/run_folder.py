"""Reads and writes the folder of `--out`.

The state file holds all that a run needs to go on, the weights too, so replacing that one file commits a checkpoint.
The model's files, which Transformers loads, follow it. No file is replaced until all the new ones are on the disk.
"""

import json
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from imbrex._cli.errors import UsageError

FORMAT = 1
STATE = "training_state.safetensors"
_MODEL_FILES = "config.json", "preprocessor_config.json", "model.safetensors"
_UNFINISHED = ".imbrex-unfinished"
_LOCK = ".imbrex-lock"
_WINDOWS_ERRORS_OF_OPEN_FILES = 5, 32  # Access is denied, or is not shared.


class InUse(UsageError):
    """Windows has refused to replace a file that is open, as when somebody tries the model during a run."""


@dataclass
class Settings:
    """Holds what the command line chose."""

    data: str | None
    model: str
    epochs: int
    seed: int
    precision: str


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0
    images: int = 0  # It counts the images of all epochs.
    epoch_loss: float = 0  # It is summed over the images of the epoch so far.
    epoch_images: int = 0


@dataclass
class Record:
    settings: Settings
    progress: Progress
    fingerprint: str  # It identifies the data.
    machine: str  # It names the target, threads and ranks, on which the bits also depend.
    config: dict[str, Any]
    recipe: dict[str, Any]
    unreadable: list[int]


@contextmanager
def claimed(folder: Path, resumes: bool) -> Iterator[None]:
    """Locks the folder for one run, and raises where that run would replace another's work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"{folder} cannot be written: {cause}") from error
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise UsageError(f"{folder} cannot be written: permission denied")
    if (others := [name for name in _MODEL_FILES if (folder / name).exists()]) and not (folder / STATE).exists():
        raise UsageError(
            f"{folder} holds a {others[0]} but no {STATE}, and it would be replaced: choose another folder"
        )
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / _LOCK, timeout=0))
        except filelock.Timeout:
            raise UsageError(f"another run is writing to {folder}") from None
        except (OSError, NotImplementedError):
            pass  # Some network file systems have no locks.
        if (folder / STATE).exists() and not resumes:
            raise UsageError(f"{folder} holds a run already: add --resume to go on with it, or choose another folder")
        yield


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


def _checksum(record: str, tensors: dict[str, Tensor]) -> str:
    """Returns the CRC-32 of the record, and then of each tensor's name and bytes in the order of the names."""
    crc = zlib.crc32(record.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(tensors[name].detach().flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _has_zeroed_tail(tensors: dict[str, Tensor]) -> bool:
    """Detects damage in a file with no checksum. It ends with the steps and the weights, which AdamW leaves nonzero."""

    def ends_in_zero(kind: str, name: str) -> bool:
        return f"{kind}/{name}" not in tensors or not tensors[f"{kind}/{name}"].flatten()[-1:].any()

    names = [key.removeprefix("step/") for key in tensors if key.startswith("step/")]
    return any(
        ends_in_zero("step", name) or (ends_in_zero("weights", name) and not ends_in_zero("exp_avg", name))
        for name in names
    )


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Returns the checked tensors of a folder whose record has already been read."""
    with safetensors.safe_open(folder / STATE, "pt") as file:
        # They are copied, since Windows would not let the next checkpoint replace a file that is still mapped.
        metadata, tensors = file.metadata(), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if "crc32" in metadata and metadata["crc32"] != _checksum(metadata["record"], tensors):
        raise UsageError(f"{folder / STATE} is damaged: its checksum does not match")
    if "crc32" not in metadata and _has_zeroed_tail(tensors):
        raise UsageError(f"{folder / STATE} is damaged: it ends in zeros")
    return tensors


def _flush(path: Path) -> None:
    """Waits until a file or a folder is on the disk. Windows does that only for a file that is open for writing."""
    if sys.platform == "win32" and path.is_dir():
        return
    handle = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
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
        metadata["crc32"] = _checksum(metadata["record"], tensors)
        safetensors.torch.save_file(tensors, unfinished / STATE, metadata)
        write_model(unfinished)
        for name in STATE, *_MODEL_FILES:
            # safetensors writes its files for the owner alone.
            shutil.copymode(unfinished / "config.json", unfinished / name)
            _flush(unfinished / name)
        for name in STATE, *_MODEL_FILES:
            (unfinished / name).replace(folder / name)
        _flush(folder)
    except (OSError, safetensors.SafetensorError) as error:
        kept = ". The last checkpoint is whole, and --resume goes on from it" if (folder / STATE).exists() else ""
        if getattr(error, "winerror", None) in _WINDOWS_ERRORS_OF_OPEN_FILES:
            raise InUse(f"{folder} cannot be written: another program may have one of its files open{kept}") from error
        raise UsageError(f"{folder} cannot be written: {getattr(error, 'strerror', None) or error}{kept}") from error
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
