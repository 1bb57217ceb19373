"""The `imbrex` command, in a folder with a space and with letters from outside ASCII."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import imbrex
import pytest

IMBREX = shutil.which("imbrex", path=sysconfig.get_path("scripts"))
SCRIPT = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU())
model(torch.ones(512, 256)).sum().backward()
print(ascii(sys.argv[1:]))
sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "Zoë's 犬 folder").mkdir()
    return folder


def run(*command, folder, status=0, **variables):
    options = {"capture_output": True, "encoding": "utf-8", "errors": "replace", "input": ""}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def test_train_saves_a_run_and_reads_it_again(folder):
    out = folder / "run ü"
    run(IMBREX, "train", "--epochs", "3", "--out", out, folder=folder)
    saved = (out / "model.safetensors").read_bytes()
    run(IMBREX, "train", "--resume", out, "--json", "report.json", folder=folder)
    assert (out / "model.safetensors").read_bytes() == saved
    assert json.loads((folder / "report.json").read_bytes())["test_accuracy"] > 0.5


def test_run_passes_arguments_and_the_status_and_prints_a_profile(folder):
    (folder / "my script.py").write_text(SCRIPT)
    arguments = ["a b", 'say "犬"', "%PATH% & $HOME"]
    done = run(IMBREX, "run", "--profile", "my script.py", *arguments, folder=folder, status=7)
    assert done.stdout.strip() == ascii(arguments)
    assert "linear" in done.stderr.partition("profile of the program")[2]


def test_run_passes_on_the_status_of_a_crash(folder):
    command = sys.executable, "-c", "import os; os._exit(-1073741819)"  # On Windows that is an access violation.
    run(IMBREX, "run", *command, folder=folder, status=subprocess.call(command))


def test_ending_run_ends_the_program():
    script = "import time; print(flush=True); time.sleep(30); print('outlived')"
    with subprocess.Popen([IMBREX, "run", sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.stdout.read() == b""


def test_the_package_loads_from_such_a_folder(folder):
    installed = Path(imbrex.__file__).parent
    if Path(imbrex._native.__file__).parent != installed:
        pytest.skip("an editable install lies in two folders")
    shutil.copytree(installed, folder / "imbrex")
    script = "import imbrex; print(imbrex.target(), 'folder' in imbrex._native.__file__)"
    assert run(sys.executable, "-c", script, folder=folder).stdout.split() == [imbrex.target(), "True"]
