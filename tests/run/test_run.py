"""`imbrex run` starts any program as it is, and reaches each of its Python processes."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest
from launching import IMBREX_RUN, run

REPORT = "import json, sys; print(json.dumps([sys.argv[1:], __name__, input()])); sys.exit(3)"
AWKWARD = ["--precision", "a b;c", "-m", "--", "$$HOME", "", "--help"]
TRAIN = """
import torch
model = torch.nn.Linear(256, 256)
def step():
    model(torch.randn(512, 256)).sum().backward()
    torch.optim.AdamW(model.parameters()).step()
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "words",
    [
        ["my job.py"],
        ["--", "my job.py"],
        ["-m", "job"],
        ["--skip-padding", "-mjob"],
        [sys.executable, "job.py"],
        ["job"],
    ],
    ids=str,
)
def test_arguments_streams_and_status_pass_through(words, tmp_path):
    for name in "my job.py", "job.py", "job":
        (tmp_path / name).write_text(REPORT)
    done = run(*words, *AWKWARD, input="typed\n")
    assert (done.returncode, json.loads(done.stdout), done.stderr) == (3, [AWKWARD, "__main__", "typed"], "")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "name a script"),
        (["--precision", "int4", "true"], 2, "invalid choice"),
        (["--skip", "true"], 2, "unrecognized arguments: --skip"),
        (["--processes", "0", "true"], 2, "at least 1"),
        (["--processes=100000", "true"], 2, "needs a CPU for each rank"),
        (["absent.py"], 127, "no such file"),
        (["absent"], 127, "no such script or command"),
        (["."], 126, "neither a Python script nor executable"),
    ],
)
def test_bad_usage_gets_a_message(words, status, message):
    done = run(*words)
    assert done.returncode == status
    assert message in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_the_program_is_the_process_that_gets_the_signal(number):
    def stop_ignoring():
        """A shell has its background jobs ignore SIGINT, and the program would rightly inherit that."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [*IMBREX_RUN, "sh", "-c", "echo $$; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=stop_ignoring) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait() == -number


def test_a_process_without_pytorch_sees_nothing_but_its_own_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code = "import sys; print(sys.path, sys.modules['sitecustomize'], {'torch', 'imbrex'} & {*sys.modules})"
    expected = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert run(sys.executable, "-c", code).stdout == "mine\n" + expected  # The launcher is a Python too.


@pytest.mark.parametrize("flag", ["-I", "-E", "-S", "-s"])
def test_another_environment_runs_untouched(flag, tmp_path):
    venv.create(tmp_path / "other")
    (tmp_path / "torch.py").write_text("")
    code = "import sys; sys.path.append('.'); import torch; print('imbrex' in sys.modules)"
    only_ours = 'PYTHONPATH=${PYTHONPATH%%:*} exec "$@"'
    done = run("sh", "-c", only_ours, "sh", "other/bin/python", flag, "-c", code)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")


def test_an_empty_profile_says_so():
    assert "called no model" in run("--profile", sys.executable, "-c", "pass").stderr


@pytest.mark.slow
def test_one_profile_has_the_work_of_every_process(tmp_path):
    (tmp_path / "child.py").write_text(f"""import imbrex, multiprocessing
{TRAIN}
torch.set_num_threads(1)
step()
(worker := multiprocessing.get_context("fork").Process(target=step)).start()
worker.join()
assert len([*torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")]) == 4
""")
    parent = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)"
    done = run("--profile", sys.executable, "-c", parent)
    assert (done.returncode, done.stdout, done.stderr.count("Wall time")) == (0, "", 1), done.stderr
    assert "2 processes" in done.stderr
    assert ["adamw", "2"] in [line.split()[:2] for line in done.stderr.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PreTrainedModel", "GenerationMixin"])
def test_a_module_that_imbrex_wraps_may_be_the_one_that_imports_pytorch(name):
    code = f"""import sys, transformers
assert "torch" not in sys.modules
transformers.{name}
from transformers import GenerationMixin, modeling_utils
print(*(each.__globals__["__name__"] for each in (GenerationMixin._sample, modeling_utils.get_hf_quantizer)))
"""
    done = run(sys.executable, "-c", code)
    assert done.stdout.split() == ["imbrex._token_choice", "imbrex._quantize.pretrained"], done.stderr
    assert "imbrex:" not in done.stderr


@pytest.mark.slow
def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("IMBREX_DISABLE", "1")
    done = run("--profile", "--precision", "int8", sys.executable, "-c", f"{TRAIN}step()")
    assert done.returncode == 0, done.stderr
    assert "0% in imbrex kernels" in done.stderr
