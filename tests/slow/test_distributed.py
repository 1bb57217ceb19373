"""Two local ranks have the gradients of one process."""

import contextlib
import copy
import itertools
import json
import subprocess
import sys

import imbrex
import models
import torch
from reference import native
from torch import distributed, multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

RANKS, MICRO_BATCHES = 2, 2
OPERATORS = {
    (): ["cross_entropy"],
    ("fuse_loss",): ["linear_cross_entropy"],
    ("fuse_loss", "compile"): ["linear_cross_entropy", "rotary"],
    ("skip_padding", "compile"): ["skip_padding", "rotary"],
}


def with_ddp(model, batches):
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)  # as for a wide model
    for batch in batches:
        with contextlib.nullcontext() if batch is batches[-1] else wrapped.no_sync():
            wrapped(**batch).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def with_fsdp(model, batches):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    for batch in batches:
        model(**batch).loss.backward()
    return [None if parameter.grad is None else parameter.grad.full_tensor() for parameter in model.parameters()]


def compare_on_rank(rank, meeting_place):
    distributed.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model = models.llama(vocab_size=3000)[0]  # large enough for gradients from the pool
    batches = [models.padded_text() for _ in range(RANKS * MICRO_BATCHES)]
    alone = copy.deepcopy(model)
    for batch in batches:
        (alone(**batch).loss / RANKS).backward()
    for spread, options in itertools.product((with_ddp, with_fsdp), OPERATORS):
        with native("linear", *OPERATORS[options]):
            got = spread(imbrex.optimize(copy.deepcopy(model), **dict.fromkeys(options, True)), batches[rank::RANKS])
        torch.testing.assert_close(got, [parameter.grad for parameter in alone.parameters()])
    imbrex.quantize(alone).zero_grad()
    quantized = imbrex.optimize(copy.deepcopy(alone), skip_padding=True)
    for batch in batches:
        (alone(**batch).loss / RANKS).backward()
    expected = [parameter.grad for parameter in alone.parameters()]
    torch.testing.assert_close(with_ddp(copy.deepcopy(quantized), batches[rank::RANKS]), expected)
    torch.testing.assert_close(with_fsdp(quantized, batches[rank::RANKS]), expected)
    distributed.destroy_process_group()


def test_ddp_with_accumulation_and_fsdp2(tmp_path):
    multiprocessing.spawn(compare_on_rank, (tmp_path / "meeting",), RANKS)


def test_torchrun_trains_as_one_process_does(tmp_path):
    def report(*launcher):
        command = ["-m", "imbrex", "train", "--epochs", "1", "--json", tmp_path / "report.json"]
        subprocess.run([sys.executable, *launcher, *command], check=True, timeout=600)
        return json.loads((tmp_path / "report.json").read_text())

    alone = report()
    spread = report(
        "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"
    )
    assert (alone["ranks"], spread["ranks"]) == (1, RANKS)
    torch.testing.assert_close(spread["loss"], alone["loss"], rtol=1e-4, atol=0)
