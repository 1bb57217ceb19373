"""Parses the arguments of the `imbrex` command, and runs the subcommand."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from imbrex_run import command, environment

from imbrex._automatic import disable
from imbrex._cli.errors import UsageError, is_out_of_memory
from imbrex._runtime.native import IS_OFF, WHY_OFF
from imbrex._runtime.target import target

_FROM_EXTRAS = {
    "bitsandbytes",
    "huggingface_hub",
    "matplotlib",
    "numpy",
    "peft",
    "PIL",
    "safetensors",
    "sklearn",
    "tqdm",
    "transformers",
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but is {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to {2**32 - 1}, but is {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="imbrex", description="Fast Transformer operators.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help=command.SUMMARY)  # It has a parser of its own.
    commands.add_parser("info", help="print the target, threads and versions")

    train = commands.add_parser("train", help="train or fine-tune a Vision Transformer")
    train.add_argument(
        "--data", type=Path, metavar="DIR", help="a folder of images for each class, or IDX files (default: digits)"
    )
    train.add_argument(
        "--model", metavar="NAME", help="mini (default), vit-tiny, vit-small, vit-base, or a Hugging Face ViT"
    )
    train.add_argument("--out", type=Path, metavar="DIR", help="keep the model, and the state of the run, in DIR")
    train.add_argument(
        "--resume", nargs="?", const=True, type=Path, metavar="DIR", help="go on with the run in DIR or --out"
    )
    train.add_argument("--epochs", type=_positive, metavar="N", help="default: enough to see 40,000 images")
    train.add_argument("--seed", type=_seed, metavar="N", help="default: 0")
    train.add_argument(
        "--precision", choices=["highest", "high", "int8"], help="of imbrex's products (default: highest)"
    )
    train.add_argument("--compare", action="store_true", help="also train with stock PyTorch, from the same seed")
    train.add_argument("--json", type=Path, metavar="FILE", help="write the results to FILE")
    check = commands.add_parser("check", help="try the options on a model beside stock PyTorch, and say which to use")
    check.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder that save_pretrained wrote")
    check.add_argument("--batch", type=_positive, default=4, metavar="N", help="default: 4")
    check.add_argument(
        "--length", type=_positive, default=128, metavar="N", help="tokens in the longest text (default: 128)"
    )
    check.add_argument(
        "--texts", type=Path, metavar="FILE", help="your texts or chats: .txt, .jsonl, .csv or .tsv (default: random)"
    )
    check.add_argument("--lora", type=_positive, nargs="?", const=16, metavar="RANK", help="train adapters (rank: 16)")
    check.add_argument("--checkpointing", action="store_true", help="with gradient checkpointing")
    check.add_argument(
        "--precision", choices=["highest", "high", "int8", "bf16"], help="bf16 means autocast (default: highest)"
    )
    check.add_argument(
        "--loss", choices=["trl", "own"], help="of a causal language model (default: TRL's, if that is installed)"
    )
    check.add_argument("--samples", type=_positive, metavar="N", help="in an epoch (default: all of --texts, or 1,000)")
    check.add_argument(
        "--layers", type=_positive, metavar="N", help="load so many, and extrapolate (default: all of a small model)"
    )
    check.add_argument(
        "--inference", action="store_true", help="check generation, or encoding if the model cannot generate"
    )
    bench = commands.add_parser("bench", help="time operators and models beside stock PyTorch and the ceilings")
    bench.add_argument("--quick", action="store_true", help="a few workloads and no compilers, in under a minute")
    bench.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    bench.add_argument("--only", nargs="+", metavar="TEXT", help="the workloads whose names hold any TEXT")
    bench.add_argument("--json", type=Path, metavar="FILE", help="write the results to FILE")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw a roofline chart: .png, .svg or .pdf")
    bench.add_argument("--markdown", type=Path, metavar="FILE", help="write tables to FILE, and a chart beside it")
    bench.add_argument("--cpu-name", metavar="NAME", help="what the results call the CPU, if a VM hides its model")
    return parser


def _run(args: argparse.Namespace) -> int:
    try:
        target()
    except RuntimeError as error:
        raise UsageError(error) from error
    if IS_OFF and args.command in ("bench", "check"):
        raise UsageError(f"{args.command} has nothing to measure, since {WHY_OFF}")
    # Each command imports its own dependencies, which are slow to load and may not be installed.
    try:
        if args.command == "info":
            from imbrex._cli.info import run
        elif args.command == "bench":
            from imbrex._cli.bench import run
        elif args.command == "check":
            from imbrex._cli.check import run
        else:
            from imbrex._cli.train import run
        return run(args)
    except ModuleNotFoundError as error:
        package, extra = (error.name or "").partition(".")[0], "bench" if args.command == "bench" else "train"
        if package not in _FROM_EXTRAS:
            raise
        raise UsageError(f"{args.command} needs {package}. Install it with: pip install 'imbrex[{extra}]'") from error
    except Exception as error:
        if isinstance(error, UsageError) or not is_out_of_memory(error):
            raise
        advice = ". Try a smaller --batch or --length" if args.command == "check" else ""
        raise UsageError(f"memory ran out{advice}") from error


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else [*argv]
    if words[:1] == ["run"]:
        command.run(words[1:])
    args = _parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.platform == "win32":
        sys.stdout.reconfigure(errors="backslashreplace")  # There, a pipe's encoding lacks most letters.
    if os.environ.pop(environment.OPTIONS, None):  # These commands compare with stock, even inside `imbrex run`.
        disable()
    try:
        return _run(args)
    except UsageError as error:
        print(f"imbrex: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(f"imbrex: {str(interrupt) or 'interrupted'}", file=sys.stderr)
        return 130
