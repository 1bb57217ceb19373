"""Nothing of a run is lost, however it ends."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import imbrex
import models
import pytest
import safetensors.torch
import torch
import transformers
from imbrex._cli import main
from imbrex._cli.train import checkpointer, run_folder, trainer
from marks import not_on_windows, slow
from picture_folders import fill, save


@pytest.fixture(scope="module", params=["untraced", slow("traced")])
def blocks(request):
    """The command traces its blocks in each run, which takes most of a test's time. `make test` goes without."""
    optimize = imbrex.optimize
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "untraced":
            patch.setattr(imbrex, "optimize", lambda model, **options: optimize(model, **options | {"compile": False}))
        yield


@pytest.fixture(scope="module")
def unbroken(blocks, tmp_path_factory):
    """Three epochs of three steps, with dropout and an unreadable image."""
    folder = tmp_path_factory.mktemp("unbroken")
    model = models.vit()[0]
    model.config.hidden_dropout_prob = model.config.attention_probs_dropout_prob = 0.2
    model.save_pretrained(folder / "start")
    (fill(folder / "data", 42) / "chats é/z.png").touch()
    arguments = [
        "train",
        *map(str, ("--data", folder / "data", "--model", folder / "start", "--epochs", 3, "--seed", 4)),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMBREX_FORCE", "1")
        assert main([*arguments, "--out", str(folder / "out"), "--json", str(folder / "report.json")]) == 0
    return arguments, folder


def assert_ends_alike(unbroken, out, *arguments):
    assert main([*arguments, "--out", str(out), "--resume", "--json", str(out.parent / "report.json")]) == 0
    assert (out / "model.safetensors").read_bytes() == (unbroken[1] / "out/model.safetensors").read_bytes()
    ours, theirs = (json.loads((folder / "report.json").read_text()) for folder in (out.parent, unbroken[1]))
    assert all(ours[key] == theirs[key] for key in ("loss", "test_accuracy", "skipped_images"))
    assert sorted(path.name for path in out.iterdir()) == sorted(path.name for path in (unbroken[1] / "out").iterdir())


def before_step(patch, step, action):
    def act_and_step(self, *args):
        if self.progress.step + 1 == step:
            action()
        return real_step(self, *args)

    real_step = trainer.Trainer._step
    patch.setattr(trainer.Trainer, "_step", act_and_step)


def interrupt(arguments, out, step):
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, step, lambda: signal.raise_signal(signal.SIGINT))
        assert main([*arguments, "--out", str(out), "--resume"]) == 130
    assert run_folder.read_record(out).progress.step == step


def test_a_file_that_is_open_for_a_while_does_not_end_the_run(unbroken, tmp_path, monkeypatch):
    """Windows refuses to replace such a file."""
    monkeypatch.setattr(checkpointer, "_WORK_PER_SAVE", 0)
    with ExitStack() as reader:
        before_step(monkeypatch, 4, lambda: reader.enter_context((tmp_path / "out/config.json").open("rb")))
        before_step(monkeypatch, 8, reader.close)
        assert_ends_alike(unbroken, tmp_path / "out", *unbroken[0])


def test_ctrl_c_saves_the_step_and_resume_needs_only_the_folder(unbroken, tmp_path):
    for step in 1, 3, 5:
        interrupt(unbroken[0], tmp_path / "out", step)
    assert_ends_alike(unbroken, tmp_path / "out", "train")


@pytest.mark.parametrize(
    "lose",
    [
        shutil.rmtree,
        lambda data: shutil.rmtree(data / "chats é"),
        lambda data: [path.unlink() for path in data.glob("*/*")],
        lambda data: [path.write_bytes(b"") for path in data.glob("*/*")],
    ],
    ids=["folder", "class", "files", "contents"],
)
def test_a_run_whose_images_go_away_stops_and_goes_on_later(unbroken, tmp_path, capsys, lose):
    data, out = shutil.copytree(unbroken[1] / "data", tmp_path / "data"), tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, 5, lambda: lose(data))
        assert main([*unbroken[0], "--data", str(data), "--out", str(out)]) == 2
    assert "can no longer be read" in capsys.readouterr().err
    assert run_folder.read_record(out).progress.step == 4
    assert_ends_alike(unbroken, out, *unbroken[0])


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-4] + bytes(4), lambda data: data.replace(b'step\\": 9', b'step\\": 8')]
)
def test_a_damaged_state_is_refused(unbroken, tmp_path, capsys, damage):
    state = shutil.copytree(unbroken[1] / "out", tmp_path / "out") / run_folder.STATE
    state.write_bytes(damage(state.read_bytes()))
    assert main(["train", "--resume", str(state.parent)]) == 2
    assert "its checksum does not match" in capsys.readouterr().err


def test_a_run_in_int8_resumes_bit_for_bit(blocks, tmp_path):
    arguments = ["train", "--data", str(fill(tmp_path / "data", 90)), "--epochs", "2", "--precision", "int8"]
    assert main([*arguments, "--out", str(tmp_path / "out"), "--json", str(tmp_path / "report.json")]) == 0
    interrupt(arguments, tmp_path / "again/out", 1)
    torch.compiler.reset()  # as in a new process
    assert_ends_alike((arguments, tmp_path), tmp_path / "again/out", "train")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("renames", [0, 1, 3, 4, 5, 8, 9, 11])
def test_death_between_any_two_renames(unbroken, tmp_path, monkeypatch, renames):
    def replace(path, target):
        if next(left, None) is None:
            raise Killed
        return real_replace(path, target)

    left, real_replace = iter(range(renames)), Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "_WORK_PER_SAVE", 0)
        patch.setattr(Path, "replace", replace)
        with pytest.raises(Killed):
            main([*unbroken[0], "--out", str(tmp_path / "out")])
    (tmp_path / "out/.imbrex-unfinished").mkdir()  # which a real death would leave
    (tmp_path / "out/.imbrex-unfinished/model.safetensors").write_bytes(b"half")
    if renames >= 4:
        transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    assert_ends_alike(unbroken, tmp_path / "out", *unbroken[0])


@pytest.mark.parametrize("blocks", [slow("traced")], indirect=True)  # The child process always traces.
def test_kill_9(unbroken, tmp_path):
    out = tmp_path / "out"
    with subprocess.Popen([sys.executable, "-m", "imbrex", *unbroken[0], "--out", out]) as victim:
        while not (out / run_folder.STATE).exists() and victim.poll() is None:
            time.sleep(0.005)
        victim.kill()
    assert_ends_alike(unbroken, out, *unbroken[0])


@not_on_windows
def test_a_full_disk_leaves_the_last_checkpoint_whole(unbroken, tmp_path, capsys):
    import resource

    out, limits = tmp_path / "out", resource.getrlimit(resource.RLIMIT_FSIZE)
    interrupt(unbroken[0], out, 2)
    before = {path: path.read_bytes() for path in out.iterdir()}
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[out / run_folder.STATE]) // 2, limits[1]))
    try:
        assert main(["train", "--resume", str(out)]) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "The last checkpoint is whole" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert_ends_alike(unbroken, out, "train")


def test_what_would_lose_work_or_change_the_run_is_refused(unbroken, tmp_path, capsys):
    def refusal(*arguments):
        assert main(["train", *map(str, arguments)]) == 2
        return capsys.readouterr().err

    out, data = (shutil.copytree(unbroken[1] / name, tmp_path / name) for name in ("out", "data"))
    assert "add --resume" in refusal("--out", out)
    assert "it would be replaced" in refusal("--out", unbroken[1] / "start")
    assert "it is a file" in refusal("--out", out / "config.json")
    assert "add --out" in refusal("--resume")
    assert "holds no saved run" in refusal("--resume", tmp_path / "typo")
    assert "started with --epochs 3" in refusal("--resume", out, "--epochs", 4)
    with run_folder.claimed(out, resumes=True):
        assert "another run" in refusal("--resume", out)
    assert main(["train", "--resume", str(out), "--data", str(data)]) == 0  # it has only moved
    save(data / "chats é/new.png")
    assert "not those that the run was started with" in refusal("--resume", out)
    safetensors.torch.save_file({}, out / run_folder.STATE, {"imbrex_format": "2"})
    assert "from a later imbrex" in refusal("--resume", out)
    (out / run_folder.STATE).write_bytes(b"junk")
    assert "is damaged" in refusal("--resume", out)
