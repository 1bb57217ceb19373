"""A PyTorch that has renamed a private name still imports imbrex, and trains as stock does."""

import json

import pytest
from paths import TESTS
from subprocesses import python_on

# These stand for the kinds: what all of imbrex needs, such as a function or a base class, and what one feature needs.
NEEDED = ["torch._C:_any_requires_grad", "torch.utils._python_dispatch:TorchDispatchMode"]
OPTIONAL = [
    "torch.optim._muon:muon",
    "torch._C:_storage_Use_Count",
    "torch._C:_dynamo.eval_frame._debug_get_cache_entry_list",
]


@pytest.mark.parametrize("names", [NEEDED + OPTIONAL, pytest.param([], marks=pytest.mark.slow)], ids=["some", "all"])
def test_a_missing_name_leaves_the_work_to_stock(names):
    run = python_on("", TESTS / "support/without_names.py", *names)
    assert run.returncode == 0, run.stderr
    outcomes = json.loads(run.stdout)
    for name, outcome in outcomes.items():
        assert "error" not in outcome, f"Without {name}: {outcome['error']}"
        assert name in outcome["asked"]
        if outcome["target"] == "off":
            assert f"it lacks {name.replace(':', '.')}" in outcome["warnings"]
        assert (outcome["kernels"] == 0) == (outcome["target"] == "off"), name
    assert all(outcomes[name]["target"] == "off" for name in NEEDED)
    assert all(outcomes[name]["target"] != "off" for name in OPTIONAL)
