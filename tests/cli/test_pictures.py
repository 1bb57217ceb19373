"""`imbrex train` on folders of pictures, as people really keep them."""

import json
import os
import pickle
import unicodedata
from functools import partial

import models
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from imbrex._cli import main
from imbrex._cli.errors import UsageError
from imbrex._cli.train import class_folders, pictures, recipe
from marks import not_on_windows
from picture_folders import fill, save
from PIL import Image


def half_dark():
    """Its left half has a quarter of full brightness, and its right half three quarters."""
    return Image.fromarray(np.repeat(np.array([[64, 192]], dtype=np.uint8), 16, 0).repeat(16, 1))


def scaled(kind, white, path):
    Image.fromarray((np.asarray(half_dark()) * (white / 255)).astype(kind)).save(path)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    half_dark().transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def translucent(path):
    image = Image.new("RGBA", (32, 16))
    image.putalpha(half_dark().point(lambda value: 255 - value))
    image.save(path)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("grey.png", lambda path: half_dark().save(path)),
        ("palette.gif", lambda path: half_dark().convert("RGB").quantize(4).save(path)),
        ("rgba.png", translucent),
        ("grey and alpha.png", lambda path: half_dark().convert("LA").save(path)),
        ("cmyk.jpg", lambda path: half_dark().convert("CMYK").save(path)),
        ("deep.png", lambda path: Image.fromarray(np.asarray(half_dark()).astype(np.uint16) * 257).save(path)),
        (
            "deep.tif",
            lambda path: Image.fromarray((np.asarray(half_dark()).astype(np.uint16) * 257).astype(">u2")).save(path),
        ),
        ("floats.tif", lambda path: Image.fromarray(np.asarray(half_dark()).astype(np.float32) / 255).save(path)),
        *(
            (f"{np.dtype(kind)} to {white}.tif", partial(scaled, kind, white))
            for kind, white in [(np.int32, 255), (np.int32, 4095), (np.int32, 65535), (np.float32, 65535)]
        ),
        ("turned.jpg", turned),
        ("bad exif.jpg", lambda path: half_dark().save(path, exif=b"Exif\0\0nonsense")),
        ("really a png.jpg", lambda path: half_dark().save(path, "PNG")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_is_read_as_a_viewer_shows_it(tmp_path, name, write):
    write(tmp_path / name)
    pictures.prepare_reading()
    edges = pictures.read(tmp_path / name, 8)[:, :, [0, -1]].float()
    torch.testing.assert_close(edges, torch.tensor([64.0, 192]).expand(3, 8, 2), rtol=0, atol=3)


@not_on_windows
def test_it_learns_past_junk_and_the_model_loads_in_transformers(tmp_path, capsys):
    folder, out = fill(tmp_path / "mes données"), tmp_path / "out"
    for junk in (
        ".DS_Store",
        "Thumbs.db",
        "chats é/._n° 0.JPG",
        "chats é/Thumbs.db",
        "__MACOSX/x/._a.png",
        "chats é/a.txt",
    ):
        (folder / junk).parent.mkdir(parents=True, exist_ok=True)
        (folder / junk).write_bytes(b"junk")
    (folder / "chats é/z empty.jpg").touch()
    (folder / "chats é/z cut.png").write_bytes((folder / "chats é/n° 1.png").read_bytes()[:50])
    (folder / "犬 dogs/z gone.png").symlink_to("nowhere")
    (folder / "犬 dogs/loop").symlink_to(folder)
    os.mkfifo(folder / "犬 dogs/pipe.png")

    arguments = "--data", folder, "--epochs", 10, "--out", out, "--json", tmp_path / "report.json"
    assert main(["train", *map(str, arguments)]) == 0
    printed, report = capsys.readouterr(), json.loads((tmp_path / "report.json").read_text())
    assert [printed.err.count(name) for name in ("z empty.jpg", "z cut.png", "z gone.png", "Thumbs")] == [1, 1, 1, 0]
    assert printed.out.endswith("Skipped 3 unreadable images.\n")
    assert (report["test_accuracy"], report["skipped_images"]) == (1, 3)
    classify = transformers.pipeline("image-classification", str(out))
    assert [classify(str(folder / name / "n° 0.JPG"))[0]["label"] for name in ("chats é", "犬 dogs")] == [
        "chats é",
        "犬 dogs",
    ]


@pytest.mark.parametrize(
    ("files", "train", "test"),
    [
        ("a/1 a/2 b/1 b/x/2", {"a": 1, "b": 1}, {"a": 1, "b": 1}),
        ("Train/a/1 Train/b/1 val/b/1 test/1", {"a": 1, "b": 1}, {"b": 1}),
        ("train/a/1 train/a/2 train/b/1 test/unlabelled", {"a": 1, "b": 1}, {"a": 1, "b": 0}),
        ("bus/1 train/1", {"bus": 1, "train": 1}, {"bus": 0, "train": 0}),
        ("unzipped/train/a/1 unzipped/train/b/1 unzipped/valid/a/1", {"a": 1, "b": 1}, {"a": 1}),
        (f"train/é/1 train/b/1 val/{unicodedata.normalize('NFD', 'é')}/1", {"b": 1, "é": 1}, {"é": 1}),
    ],
)
def test_layouts(tmp_path, files, train, test):
    for name in files.split():
        save(tmp_path / f"{name}.png")
    counts = [{name: len(paths) for name, paths in split.items()} for split in class_folders.find(tmp_path)]
    assert counts == [train, test]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("", "holds no images"),
        ("a/.DS_Store b/notes.txt", "holds no images"),
        ("1.png 2.png", "no folder for each class"),
        ("cats/1.png dogs/Thumbs.db", "only one class, 'cats'"),
        ("train/a/1.png train/b/1.png val/c/1.png", "has a class 'c'"),
        ("a/1.png b/1.heic", "fewer than two classes with an image that can be read"),
    ],
)
def test_a_folder_that_will_not_do(tmp_path, capsys, files, message):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        save(tmp_path / name) if name.endswith(".png") else (tmp_path / name).write_text("junk")
    assert main(["train", "--data", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_a_preset(tmp_path):
    arguments = "--data", fill(tmp_path / "data", 2), "--model", "vit-tiny", "--epochs", 1, "--out", tmp_path / "out"
    assert main(["train", *map(str, arguments)]) == 0
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").hidden_size == 192


@pytest.mark.parametrize("on_digits", [False, True])
def test_fine_tuning_starts_from_the_given_weights(tmp_path, on_digits):
    start = models.vit()[0]
    start.save_pretrained(tmp_path / "start")
    data = () if on_digits else ("--data", fill(tmp_path / "data"))
    assert (
        main(["train", *map(str, (*data, "--model", tmp_path / "start", "--epochs", 1, "--out", tmp_path / "out"))])
        == 0
    )
    tuned = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    assert tuned.config.num_labels == (10 if on_digits else 2)
    before, after = (model.vit.embeddings.position_embeddings for model in (start, tuned))
    assert 0 < (before - after).abs().max() < 0.01


@pytest.mark.parametrize("by_index", [False, True])
def test_nothing_is_unpickled(tmp_path, capsys, monkeypatch, by_index):
    model = models.vit()[0]
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    if by_index:
        index = {"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), "pytorch_model.bin")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for module in torch, pickle:
        monkeypatch.setattr(module, "load", lambda *args, **options: pytest.fail("it was unpickled"))
    assert main(["train", "--model", str(tmp_path)]) == 2
    assert "safetensors" in capsys.readouterr().err


def test_an_index_on_the_hub_is_read_too(tmp_path, monkeypatch):
    """The hub is a mock, on which only the model `a/sharded` has an index."""

    def download(name, file):
        if name != "a/sharded":
            raise EntryNotFoundError(file)
        (tmp_path / file).write_text(json.dumps({"weight_map": {"weight": "pytorch_model.bin"}}))
        return str(tmp_path / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    recipe._require_safetensors("a/whole", {})
    with pytest.raises(UsageError, match="not safetensors"):
        recipe._require_safetensors("a/sharded", {})


def test_a_wrong_model(tmp_path, capsys):
    models.llama()[0].config.save_pretrained(tmp_path)
    assert [main(["train", "--model", name]) for name in (str(tmp_path), "vit-tinny")] == [2, 2]
    errors = capsys.readouterr().err
    assert "must be a ViT, but its model_type is 'llama'" in errors
    assert "nor one of mini, vit-tiny" in errors
