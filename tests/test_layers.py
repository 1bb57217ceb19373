"""The C++ keeps to its layers, and PyTorch's private names to one module. `make lint` checks Python's layers."""

import ast
import re

from paths import ROOT

# From the bottom, as in docs/internals/architecture.md. A file is in the first that matches.
LAYERS = [
    r"include/imbrex/tile/\w+\.h",
    r"include/imbrex/tile/cuda/(vocabulary|launch_log)\.cuh",
    r"sim/.*",
    r"include/imbrex/tile/.*",
    r"include/imbrex/kernels/.*",
    r"include/imbrex/.*",
    r"src/(targets|runtime|jit)/.*",
    r"src/ops/.*",
    r"src/plan/.*",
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


PACKAGE = ROOT / "python/imbrex"


def python_nodes():
    for path in PACKAGE.rglob("*.py"):
        yield from ((path.relative_to(PACKAGE), node) for node in ast.walk(ast.parse(path.read_text())))


def imported_names(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_private_pytorch_names_are_in_their_own_modules():
    allowed = "_torch_compat.py", "_dynamo_compat.py"
    private = [
        (str(path), name)
        for path, node in python_nodes()
        for name in ([ast.unparse(node)] if isinstance(node, ast.Attribute) else imported_names(node))
        if re.match(r"(torch|Tensor|nn|F)(\.\w+)*\._[^_]", name) and path.name not in allowed
    ]
    assert private == []
