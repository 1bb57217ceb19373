"""`imbrex run --processes` starts pinned ranks of a DDP program, stops any other, and leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from launching import IMBREX_RUN, run

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two ranks need two CPUs")

MODEL = """
import json, os, sys, time, torch
rank = int(os.environ["RANK"])
torch.manual_seed(0)
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
GROUP = 'torch.distributed.init_process_group("gloo")\n'
DDP = "model = torch.nn.parallel.DistributedDataParallel(model)\n"
BACKWARD = "model(torch.full((64, 64), rank + 1.0)).sum().backward()\n"
BY_HAND = "torch.distributed.all_reduce(model.weight.grad)\n"
STEP = "optimizer.step()\n"
DONE = "os.write(1, b'done\\n')\n"
REPORT = """
facts = {"gradient": model.module.weight.grad.mean().item(), "arguments": sys.argv[1:]}
facts |= {"cpus": [*os.sched_getaffinity(0)], "threads": torch.get_num_threads()}
os.write(1, json.dumps(facts).encode() + b"\\n")
"""


@pytest.fixture(autouse=True)
def _leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # Stock's optimisers make that folder.
    yield
    assert {path.name for path in tmp_path.iterdir()} <= {"job.py"}


@pytest.mark.parametrize("launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]])
def test_two_ranks_share_their_gradients(launcher, tmp_path):
    (tmp_path / "job.py").write_text(MODEL + GROUP + DDP + BACKWARD + STEP + REPORT)
    done = run("--processes", 2, "--profile", *launcher, "job.py", "$$ ${local_rank}", "--nnodes")
    assert done.returncode == 0, done.stderr
    first, second = map(json.loads, done.stdout.splitlines())
    assert first["gradient"] == second["gradient"] == 64 * 1.5
    assert first["arguments"] == ["$$ ${local_rank}", "--nnodes"]
    assert set(first["cpus"]) <= os.sched_getaffinity(0) - set(second["cpus"])
    assert first["threads"] <= len(first["cpus"])
    assert done.stderr.count("Wall time") == 1
    assert "2 processes" in done.stderr


@pytest.mark.parametrize(
    ("flags", "code"),
    [([], MODEL + GROUP + BACKWARD + BY_HAND + STEP + DONE), (["-E"], "import os, torch\n" + GROUP + DONE)],
    ids=["gradients by hand", "without imbrex"],
)
def test_other_distributed_programs_run(flags, code):
    done = run("--processes", 2, sys.executable, *flags, "-c", code + "torch.distributed.destroy_process_group()")
    assert (done.returncode, done.stdout) == (0, "done\n" * 2), done.stderr


@pytest.mark.parametrize(
    ("code", "printed", "reason"),
    [
        ("import os\n" + DONE, "done\n", "ended without starting a process group"),
        (MODEL + BACKWARD + DONE, "", "began to train without"),
        (MODEL + GROUP + BACKWARD + STEP + DONE, "", "shared no gradients"),
    ],
    ids=["no model", "no group", "no DDP"],
)
def test_a_program_without_ddp_is_stopped(code, printed, reason):
    done = run("--processes", 2, sys.executable, "-c", code)
    assert (done.returncode, done.stdout, done.stderr.count("uses DDP")) == (2, printed, 1), done.stderr
    assert reason in done.stderr


def test_a_ranks_child_ends_when_the_launcher_is_killed():
    child = "import time, torch; print('ready', flush=True); time.sleep(600)"
    command = [*IMBREX_RUN, "--processes", "auto", "sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", child]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.kill()
        assert process.communicate(timeout=300)[0] == b""  # The pipe closes only once the child has ended.


def test_a_failure_gives_its_own_status():
    done = run("--processes", 2, "sh", "-c", "echo broken >&2; exit 7")
    assert (done.returncode, done.stderr) == (7, "broken\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_ends_every_rank(number):
    command = [*IMBREX_RUN, "--processes", "2", "--profile", "sh", "-c", "echo ready; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        while len(ranks := psutil.Process(process.pid).children()) < 2:
            assert process.poll() is None
        process.send_signal(number)
        assert process.stdout.read() == b""  # The pipe closes only once every rank has ended.
        assert process.wait() == -number
    if number != signal.SIGKILL:
        assert not any(rank.is_running() for rank in ranks)
