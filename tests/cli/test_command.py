import gzip
import json
import struct

import imbrex
import pytest
import torch
from imbrex._cli import main
from imbrex._cli.train import data, trainer


def idx(values, code=0x08, dtype=">u1"):
    return (
        struct.pack(f">HBB{values.dim()}I", 0, code, values.dim(), *values.shape)
        + values.numpy().astype(dtype).tobytes()
    )


@pytest.fixture
def folder(tmp_path):
    """Dark and bright images, labelled 1 and 2."""
    folder = tmp_path / "daten é"
    folder.mkdir()
    for split, count in ("train", 257), ("t10k", 40):
        labels = torch.arange(count) % 2
        (folder / f"{split}-images-idx3-ubyte").write_bytes(
            idx(torch.randint(90, (count, 7, 6)) + 150 * labels[:, None, None])
        )
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx(labels + 1))
    return folder


def test_info(capsys):
    assert main(["info"]) == 0
    facts = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (facts["target"], facts["PyTorch"]) == (imbrex.target(), torch.__version__)
    assert facts["threads"] == str(torch.get_num_threads())


@pytest.mark.slow
def test_it_learns_the_digits(tmp_path):
    assert main(["train", "--epochs", "6", "--json", str(tmp_path / "out.json")]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert 0.8 < report["test_accuracy"] <= 1
    assert report["images_per_second"] > 0


def test_compare_starts_both_from_one_seed_and_runs_them_in_turn(folder, tmp_path, capsys, monkeypatch):
    turns, step = [], trainer.Trainer.step
    monkeypatch.setattr(trainer.Trainer, "step", lambda self: turns.append(self.name[0]) or step(self))
    assert (
        main(["train", "--data", str(folder), "--epochs", "2", "--compare", "--json", str(tmp_path / "out.json")]) == 0
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["test_accuracy"] == report["stock"]["test_accuracy"] == 1
    assert report["loss"] == pytest.approx(report["stock"]["loss"], rel=1e-3)
    assert "".join(turns) == "iiiissssiiss"
    assert "stock" in capsys.readouterr().out


def gzipped(path):
    path.with_name(path.name + ".gz").write_bytes(gzip.compress(path.read_bytes()))


def nested(path):
    (path.parent / "Fashion" / "raw").mkdir(parents=True, exist_ok=True)
    path.rename(path.parent / "Fashion" / "raw" / path.name)


@pytest.mark.parametrize(
    "change",
    [
        gzipped,
        nested,
        lambda path: (gzipped(path), path.unlink()),
        lambda path: path.write_bytes(gzip.compress(path.read_bytes())),
        lambda path: path.rename(path.with_name(path.name + ".gz")),
        lambda path: path.rename(path.with_name(path.name.replace("-idx", ".idx").upper())),
        lambda path: path.rename(path.with_name("emnist-" + path.name.replace("t10k", "test"))),
        lambda path: path.with_name("._" + path.name).write_bytes(b"junk"),
    ],
)
def test_files_as_people_keep_them(folder, change):
    expected = data.from_folder(folder)
    for path in list(folder.iterdir()):
        change(path)
    got = data.from_folder(folder)
    torch.testing.assert_close((got.train, got.test), (expected.train, expected.test))


def test_floats_and_colours(folder):
    images = torch.randn(257, 7, 6, 3)
    (folder / "train-images-idx3-ubyte").write_bytes(idx(images, 0x0D, ">f4"))
    (folder / "t10k-images-idx3-ubyte").write_bytes(idx(images[:40], 0x0D, ">f4"))
    assert torch.equal(data.from_folder(folder).train.images, images.permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte", None, "has no train images"),
        ("train-images-idx3-ubyte", b"", "is truncated"),
        ("train-images-idx3-ubyte", b"<html>Not found</html>", "is not an IDX file"),
        ("train-images-idx3-ubyte", idx(torch.zeros(257, 7, 6))[:-5], "5 more bytes were expected"),
        ("train-images-idx3-ubyte", idx(torch.zeros(257, 7, 6)) + b"x", "holds more data"),
        ("train-images-idx3-ubyte", gzip.compress(idx(torch.zeros(257, 7, 6)))[:-9], "cannot be read"),
        ("train-images-idx3-ubyte", struct.pack(">4I", 0x803, 2**31, 2**31, 28), "claims a shape"),
        ("train-images-idx3-ubyte", idx(torch.zeros(257)), "must hold images"),
        ("t10k-images-idx3-ubyte", idx(torch.zeros(40, 5, 5)), "but test images of shape [1, 5, 5]"),
        ("train-labels-idx1-ubyte", idx(torch.zeros(9)), "must hold 257 labels"),
        ("train-labels-idx1-ubyte", idx(torch.zeros(257)), "only one class"),
        ("other-train-labels-idx1-ubyte", b"", "more than one set of train labels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_gets_a_message(folder, capsys, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    assert main(["train", "--data", str(folder)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("option", "message"), [("--data", "is not a folder"), ("--json", "there is no folder")])
def test_a_missing_path_is_reported_before_training(tmp_path, capsys, option, message):
    assert main(["train", option, str(tmp_path / "no" / "such")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("epochs", ["0", "-1", "1.5"])
def test_epochs_must_be_a_positive_whole_number(capsys, epochs):
    with pytest.raises(SystemExit):
        main(["train", "--epochs", epochs])
    assert "at least 1" in capsys.readouterr().err
