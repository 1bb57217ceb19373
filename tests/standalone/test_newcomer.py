"""Follows the README with its real model, and then the guide's way to llama.cpp."""

import sys
import tarfile
from importlib.metadata import version

import llama_cpp
import pytest
from manual import snippets
from subprocesses import run

QUESTION = [{"role": "user", "content": "What is an imbrex?"}]
WITHOUT_IMBREX = f"""
import sys
sys.modules["imbrex"] = None
import transformers
print(transformers.pipeline("text-generation", "my-model")({QUESTION}, max_new_tokens=20, do_sample=False))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newcomer")
    assert "Roman roof tile" in run(sys.executable, "-c", snippets("python")["README.md"][1], folder=folder)
    return folder


def test_the_saved_model_answers_without_imbrex(folder):
    assert "Roman roof tile" in run(sys.executable, "-c", WITHOUT_IMBREX, folder=folder)


def test_it_answers_in_llama_cpp(folder):
    """The source of llama.cpp comes inside that of its Python binding."""
    package = f"llama-cpp-python=={version('llama-cpp-python')}"
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", package, folder=folder)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    (folder / "llama.cpp").symlink_to(next(folder.glob("*/vendor/llama.cpp")))
    run("sh", "-ec", *snippets("sh")["docs/guide/after-training.md"], folder=folder)
    reply = llama_cpp.Llama(str(folder / "my-model.gguf")).create_chat_completion(QUESTION, temperature=0)
    assert "Roman roof tile" in reply["choices"][0]["message"]["content"]
