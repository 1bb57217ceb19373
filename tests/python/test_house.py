"""The tree and its manual agree with each other."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

# From the bottom, as in docs/architecture.md. A file is in the first that matches.
LAYERS = [
    r"include/imbrex/tile/\w+\.h",
    r"include/imbrex/tile/cuda/vocabulary\.cuh",
    r"sim/.*",
    r"include/imbrex/tile/.*",
    r"include/imbrex/kernels/.*",
    r"include/imbrex/.*",
    r"src/(targets|runtime|jit)/.*",
    r"src/ops/.*",
    r"python/binding/.*",
]


def layer_of(path):
    return next(number for number, pattern in enumerate(LAYERS) if re.fullmatch(pattern, path))


def includes():
    sources = (path for folder in ("include", "sim", "src", "python/binding") for path in (ROOT / folder).rglob("*"))
    for source in (path for path in sources if path.suffix in (".h", ".cuh", ".cpp", ".cu")):
        for name in re.findall(r'#include "(.*)"', source.read_text()):
            found = next(
                path for base in (ROOT / "include", ROOT / "src", ROOT, source.parent) if (path := base / name).exists()
            )
            yield source.relative_to(ROOT).as_posix(), found.relative_to(ROOT).as_posix()


def test_no_include_points_upwards():
    assert [(source, header) for source, header in includes() if layer_of(header) > layer_of(source)] == []


def test_no_kernel_or_target_includes_another_target():
    def target_of(path):
        return re.findall(r"include/imbrex/tile/(\w+)/", path)

    below = [(source, header) for source, header in includes() if re.match("include/imbrex/(tile|kernels)/", source)]
    assert [(source, header) for source, header in below if target_of(header) not in ([], target_of(source))] == []


@pytest.mark.parametrize("page", ["README.md", "docs/tile-language.md"])
def test_the_snippets_run(page):
    snippets, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    assert snippets
    for snippet in snippets:
        exec(snippet, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    assert [link for link in re.findall(r"\]\(([^)#:]+)[)#]", text) if not (page.parent / link).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)
