"""The manual's commands run as they are written, on tiny models."""

import json
import os
import socket
import subprocess
import sysconfig

import picture_folders
import pytest
from manual import save_stand_ins, snippets

# These blocks install, download or time something. `make test-install`, `lint`, `test-newcomer` and `figures` do that.
ELSEWHERE = "pip install", "make format", "python llama.cpp/", "python bench/"
BLOCKS = [block for blocks in snippets("sh").values() for block in blocks if not block.startswith(ELSEWHERE)]

TRAIN = """
import os, pathlib, torch

model = torch.nn.Linear(8, 8)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
model(torch.ones(4, 8)).sum().backward()
pathlib.Path("ranks").write_text(os.environ.get("WORLD_SIZE", "1"))
"""


def free_port():
    with socket.create_server(("localhost", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: " ".join(block.split()[:7]))
def test_the_commands_run(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The other tests have the other cores.
    save_stand_ins(block)
    picture_folders.fill(tmp_path / "photos")
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "my-chats").mkdir()
    (tmp_path / "my-chats/train.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Why?"}]}))

    machines = 2 if "--nnodes 2" in block else 1
    script = block.replace("first-machine:29400", f"localhost:{free_port()}")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for process in [subprocess.Popen(["sh", "-ec", script], **output) for _ in range(machines)]:
        printed, _ = process.communicate()
        assert process.returncode == 0, printed
    if "train.py" in block:
        assert int((tmp_path / "ranks").read_text()) >= machines
