"""What `imbrex bench` reports, never how fast it was."""

import json

import pytest
import torch
from imbrex._cli import main
from imbrex._cli.bench.workloads import WORKLOADS
from reference import native


def test_the_table_the_json_and_the_chart(tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "roofline é.PNG")]
    assert main(["bench", "--quick", "--only", "linear 3152", "gelu 1024", *files]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    rows = [(result["workload"].split()[0], result["type"], list(result["seconds"])) for result in report["results"]]
    both = ["stock", "imbrex"]
    assert rows == [
        ("linear", "fp32", both),
        ("linear", "high", ["imbrex"]),
        ("gelu", "fp32", both),
        ("gelu", "bf16", both),
    ]
    assert all(result["speedup"] > 0 and result["share"] > 0 for result in report["results"])
    assert report["ceilings"]["fp32_gflops"] > 0
    assert "linear 3152x768x192" in capsys.readouterr().out
    assert (tmp_path / "roofline é.PNG").read_bytes().startswith(b"\x89PNG")
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("workload", [w for w in WORKLOADS if w.flops < 2e9 and w.elements < 1e7], ids=lambda w: w.name)
def test_a_workload_runs_the_operator_that_it_names(workload):
    with native(workload.name.split()[0]):
        workload.build("imbrex", torch.float32)()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--only", "abacus"], "no workload's name holds 'abacus'"),
        (["--plot", "chart.bmp"], "must end in one of"),
        (["--json", "no such folder/out.json"], "there is no folder"),
    ],
)
def test_bad_arguments_are_refused_before_the_work(args, message, capsys):
    assert main(["bench", *args]) == 2
    assert message in capsys.readouterr().err
