"""`imbrex train`."""

import argparse
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import torch
from torch import distributed

from imbrex._command import data, files
from imbrex._runtime import matmul_precision, target

DEFAULT_IMAGES = 40_000


@contextmanager
def _ranks() -> Iterator[int]:
    """Joins the other processes if torchrun started this one. Yields its rank."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield 0
        return
    distributed.init_process_group("gloo")
    try:
        yield distributed.get_rank()
    finally:
        distributed.destroy_process_group()


def run(args: argparse.Namespace) -> int:
    if args.json and os.environ.get("RANK", "0") == "0":
        files.check_writable(args.json)
    dataset = data.from_folder(args.data) if args.data else data.digits()
    epochs = args.epochs or min(100, math.ceil(DEFAULT_IMAGES / len(dataset.train.labels)))

    from imbrex._command.trainer import Trainer  # Transformers takes seconds to load, so the checks come first

    with _ranks() as rank:
        trainers = [Trainer(dataset, args.seed, with_imbrex) for with_imbrex in (True, False)[: 1 + args.compare]]
        ranks = trainers[0].ranks
        if rank == 0:
            count = len(dataset.train.labels)
            print(f"{dataset.name}: {count:,} training images, {dataset.classes} classes, epochs: {epochs}")
            print(f"target {target()}, threads: {torch.get_num_threads()}, ranks: {ranks}", flush=True)
        results = {}
        for trainer in trainers:
            with matmul_precision(args.precision if trainer.name == "imbrex" else "highest"):
                results[trainer.name] = trainer.run(epochs)
    if rank > 0:
        return 0

    print(f"\n{'':8}{'test accuracy':>14}{'images/s':>10}{'seconds':>9}")
    for name, result in results.items():
        print(f"{name:8}{result.test_accuracy:14.1%}{result.images_per_second:10,.0f}{result.seconds:9.1f}")
    report = asdict(results["imbrex"]) | {
        "epochs": epochs,
        "precision": args.precision,
        "target": target(),
        "threads": torch.get_num_threads(),
        "ranks": ranks,
    }
    if args.compare:
        speedup = results["stock"].seconds / results["imbrex"].seconds
        print(f"\nimbrex ran at {speedup:.2f} times the speed of stock PyTorch.")
        report |= {"stock": asdict(results["stock"]), "speedup": speedup}
    if args.json:
        files.write_json(args.json, report)
    return 0
