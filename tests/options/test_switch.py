import os
import subprocess
import sys

import pytest

OFF = """
import imbrex, pathlib, torch
from imbrex._cli import main

x, model = torch.randn(512, 512), torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU())
expected = model(x)
with imbrex.profile() as profile:
    assert torch.equal(imbrex.optimize(model)(x), expected) and "forward" not in vars(model)
    assert torch.equal(torch.compile(lambda x: model(x), backend="imbrex")(x), expected)
    assert torch.equal(imbrex.functional.softmax(x, -1), x.softmax(-1))
    imbrex.functional.linear_cross_entropy(model(x), x, torch.arange(512)).backward()
    imbrex.optim.AdamW(model.parameters()).step()
    assert main(["train", "--epochs", "1"]) == main(["info"]) == 0 and main(["bench"]) == 2
assert not profile.native and imbrex.target() == "off"
assert not any(f"imbrex-{name}.so" in pathlib.Path("/proc/self/maps").read_text() for name in ("avx2", "generic"))
imbrex.jit("struct K : Map<Out<float>> {};").compile("generic")
"""


@pytest.mark.slow
def test_one_variable_switches_it_all_off():
    environment = os.environ | {"IMBREX_DISABLE": "1", "IMBREX_TARGET": "abacus"}
    run = subprocess.run([sys.executable, "-c", OFF], env=environment, capture_output=True, text=True)
    assert run.stderr.splitlines()[-1].startswith("RuntimeError: K cannot run, since IMBREX_DISABLE is set"), run.stderr
