"""Parses the flags of `imbrex run`, and starts the program with them in its environment."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from imbrex_run import environment, program

SUMMARY = "run a script, a module or any command, with every model optimised"

_WITH_VALUE = "--precision", "--processes"
_SITE = str(Path(__file__).with_name("site"))


def _count(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text) >= 1):
        raise argparse.ArgumentTypeError(f"must be auto or a whole number of at least 1, but is {text!r}")
    return text if text == "auto" else int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="imbrex run",
        usage="%(prog)s [FLAGS] (SCRIPT | -m MODULE | COMMAND) [ARGUMENTS]",
        description=f"{SUMMARY.capitalize()}. Everything after its name goes to the program.",
        allow_abbrev=False,
    )
    parser.add_argument("--precision", choices=["highest", "high", "int8", "fp8"], help="of the matrix products")
    parser.add_argument(
        "--skip-padding", action="store_true", help="promise not to read the padded positions that a model returns"
    )
    parser.add_argument("--fuse-loss", action="store_true", help="never store a language model's logits in training")
    parser.add_argument(
        "--processes", type=_count, metavar="N|auto", help="start N ranks for DDP, each on its own cores and memory"
    )
    parser.add_argument("--profile", action="store_true", help="print what ran where at the end, on stderr")
    return parser


def _split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns our flags, and the program with its arguments. argparse would look for flags among those too."""
    place = 0
    while place < len(words) and words[place].startswith("-") and not words[place].startswith("-m"):
        if words[place] == "--":
            return [*words[:place]], [*words[place + 1 :]]
        place += 2 if words[place] in _WITH_VALUE else 1
    return [*words[:place]], [*words[place:]]


def _export(flags: argparse.Namespace) -> None:
    options = {"precision": flags.precision, "skip_padding": flags.skip_padding, "fuse_loss": flags.fuse_loss}
    os.environ[environment.OPTIONS] = json.dumps({name: value for name, value in options.items() if value})
    if flags.profile:
        os.environ.setdefault(environment.PROFILE, "on")
    if (path := os.environ.get("PYTHONPATH", "")).partition(os.pathsep)[0] != _SITE:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_SITE, path)))


def run(arguments: Sequence[str]) -> NoReturn:
    """Runs `imbrex run` with the arguments after those two words."""
    parser, (ours, words) = _parser(), _split(arguments)
    flags = parser.parse_args(ours)
    if words in ([], ["-m"]):
        parser.error("name a script, a module or a command")
    if flags.processes is not None and sys.platform != "linux":
        parser.error("--processes needs Linux, to place the ranks. Use: imbrex run torchrun --nproc-per-node N SCRIPT")
    command = program.resolve(words)
    _export(flags)
    if flags.processes is None:
        program.replace_by(command)
    from imbrex_run import torchrun

    torchrun.run(command, count=None if flags.processes == "auto" else flags.processes)


def run_if_asked_of_module() -> None:
    """Takes `python -m imbrex run` over, while Python is still importing the package to find its `__main__`."""
    if sys.argv[:2] == ["-m", "run"] and sys.orig_argv[-len(sys.argv)] in ("imbrex", "-mimbrex"):
        run(sys.argv[2:])


def main() -> int:
    """Is the `imbrex` command. `run` goes without PyTorch, whose import takes seconds and may pin the process."""
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    from imbrex._cli import main

    return main()
