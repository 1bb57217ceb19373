"""Implements `imbrex info`, which prints the target, the threads and the versions."""

import argparse
import platform
from importlib import metadata

import torch

from imbrex._runtime.native import native
from imbrex._runtime.target import target


def run(args: argparse.Namespace) -> int:
    facts = {
        "target": target(),
        "available": ", ".join(native.available_targets()),
        "CUDA": "built" if native.has_cuda() else "not built",
        "threads": torch.get_num_threads(),
        "imbrex": metadata.version("imbrex"),
        "PyTorch": torch.__version__,
        "Python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    for name, value in facts.items():
        print(f"{name:10} {value}")
    return 0
