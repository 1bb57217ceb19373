"""Finds the pictures in one folder for each class, with or without train/ and val/ above them."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from imbrex._cli.errors import UsageError
from imbrex._cli.train.pictures import SUFFIXES

Classes = dict[str, list[Path]]

_TEST_NAMES = "val", "valid", "validation", "test"


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Lists a folder in an order that is the same everywhere, without what systems and tools leave behind."""
    try:
        with os.scandir(folder) as listing:
            entries = [e for e in listing if not e.name.startswith(".") and e.name not in ("__MACOSX", "@eaDir")]
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}") from error
    return sorted(entries, key=lambda entry: _spelling(entry.name))


def _spelling(name: str) -> str:
    """Normalises a name. macOS writes an accent apart from its letter, and an old archive's names may not be UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode("utf-8", "backslashreplace"))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry)  # noqa: PTH112, and unlike the entry's own method it takes a loop of links


def _is_picture(entry: os.DirEntry[str]) -> bool:
    """Says whether to read an entry.

    A broken link counts, so that it is reported. A pipe does not, as it would hang.
    """
    is_named_so = entry.name.rpartition(".")[2].lower() in SUFFIXES and "." in entry.name
    return is_named_so and (os.path.isfile(entry) or not os.path.exists(entry))  # noqa: PTH110, PTH113


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if _is_folder(entry)]


def _has_pictures(folder: Path) -> bool:
    return any(map(_is_picture, _entries(folder)))


def _pictures(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    for entry in [] if real in above else _entries(folder):
        if _is_folder(entry):
            yield from _pictures(Path(entry), above | {real})
        elif _is_picture(entry):
            yield Path(entry)


def _classes(folder: Path) -> Classes:
    classes: Classes = {}
    for subfolder in _subfolders(folder):
        if pictures := list(_pictures(subfolder, frozenset([folder.resolve()]))):
            classes.setdefault(_spelling(subfolder.name), []).extend(pictures)
    return classes


def _held_out(classes: Classes) -> tuple[Classes, Classes]:
    """Holds out every fifth picture of each class for the test, starting with the second."""
    train = {name: [path for i, path in enumerate(paths) if i % 5 != 1] for name, paths in classes.items()}
    return train, {name: paths[1::5] for name, paths in classes.items()}


def find(folder: Path) -> tuple[Classes, Classes]:
    """Returns the training pictures and the test pictures."""
    subfolders = _subfolders(folder)
    named = {subfolder.name.lower(): subfolder for subfolder in subfolders}
    training, testing = (
        named.get("train") or named.get("training"),
        next(filter(None, map(named.get, _TEST_NAMES)), None),
    )
    if training and not testing and _has_pictures(training) and len(subfolders) > 1:
        training = None  # Here "train" is a class, as "bus" may be.
    if not training and len(subfolders) == 1 and not subfolders[0].is_symlink() and not _has_pictures(subfolders[0]):
        return find(subfolders[0])  # An archive often unpacks into one folder.
    root = training or folder
    classes = _classes(root)
    if not classes:
        raise UsageError(
            f"{root} holds images, but no folder for each class"
            if _has_pictures(root)
            else f"{root} holds no images: expected one folder for each class, or IDX files"
        )
    if len(classes) == 1:
        raise UsageError(f"{root} has only one class, {next(iter(classes))!r}, but at least two are needed")
    test = _classes(testing) if training and testing else {}
    if strangers := sorted(set(test) - set(classes)):
        raise UsageError(f"{testing} has a class {strangers[0]!r}, but {training} has no images of it")
    return (classes, test) if test else _held_out(classes)
