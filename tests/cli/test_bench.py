"""What `imbrex bench` reports, never how fast it was."""

import json
from dataclasses import replace

import imbrex
import pytest
import torch
from imbrex._cli import main
from imbrex._cli.bench import WORKLOADS, cpu, jobs, workloads
from imbrex._cli.bench.measure import Result, _beside_int8, _warmed_up
from imbrex._cli.bench.workloads import OPERATORS
from imbrex._runtime import measured
from reference import ATTENTION, native
from torch import nn


def test_the_table_the_json_and_the_chart(tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "roofline é.PNG")]
    assert main(["bench", "--quick", "--only", "linear 3152", "gelu 1024", *files]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    rows = [(result["workload"].split()[0], result["type"], list(result["seconds"])) for result in report["results"]]
    features = torch.cpu.get_capabilities()
    int8 = rows.pop(2)
    assert int8[:2] == ("linear", "int8")
    assert (
        int8[2] == ["stock-autocast", "onednn-int8", "imbrex"] if features.get("avx512_vnni") else "imbrex" in int8[2]
    )
    rows = [row for row in rows if row[0] != "linear" or row[1] not in ("bf16", "fp16")]  # where stock has a unit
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


@pytest.mark.slow
def test_the_page_gives_each_mode_of_a_job_against_the_fastest_rival(tmp_path, monkeypatch):
    small = replace(jobs.JOBS[-1], description="A small ViT")
    monkeypatch.setattr("imbrex._cli.bench.page.JOBS", [small])
    files = "--json", str(tmp_path / "out.json"), "--markdown", str(tmp_path / "my results.md")
    assert main(["bench", "--quick", "--only", small.name, "add 1024", *files, "--cpu-name", "My CPU"]) == 0
    report, page = json.loads((tmp_path / "out.json").read_text()), (tmp_path / "my results.md").read_text()
    assert "on My CPU, target" in page
    fp32, int8 = report["results"][-2:]
    assert fp32["rival"] == min((name for name in fp32["seconds"] if "stock" in name), key=fp32["seconds"].get)
    cells = next(line for line in page.splitlines() if "A small ViT" in line).strip("| ").split(" | ")
    speedups = fp32["speedups"]["imbrex"], fp32["speedups"]["imbrex-all"], int8["speedups"]["imbrex-all"]
    assert cells[2:] == [f"{speedup:.2f}x" for speedup in speedups]
    assert report["cpu"] in page
    assert "| add 1024x768 | bf16 |" in page
    assert (tmp_path / "my results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("workload", [w for w in OPERATORS if w.flops < 2e9 and w.elements < 1e7], ids=lambda w: w.name)
def test_a_workload_runs_the_operator_that_it_names(workload):
    with native(workload.name.split()[0]):
        workload.build("imbrex", "fp32")()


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


def test_an_int8_row_multiplies_in_int8_and_its_rival_in_bf16():
    linear = next(workload for workload in WORKLOADS if workload.name == "linear 384x384x384")
    gradients = {}
    for kind, implementation in ("fp32", "imbrex"), ("int8", "imbrex"), ("int8", "stock-autocast"):
        gradients[kind, implementation] = _warmed_up(linear, kind, implementation)()[0]
    exact = gradients.pop(("fp32", "imbrex"))
    in_int8, in_bf16 = ((gradient - exact).norm() / exact.norm() for gradient in gradients.values())
    assert 1e-3 < in_bf16 < 5e-3 < in_int8 < 2e-2


@pytest.fixture
def _with_amx(monkeypatch, tmp_path):
    monkeypatch.delenv("IMBREX_FORCE")
    monkeypatch.setattr("imbrex._runtime.matrix_units.MATRIX_UNITS", {torch.bfloat16: "AMX"})
    monkeypatch.setattr(measured, "path", lambda: tmp_path / "measured.json")
    measured._is_faster.cache_clear()
    yield
    measured._is_faster.cache_clear()


def products_timed(**speedups):
    names = [workload.name for workload in WORKLOADS if workload.name.startswith(("linear", "matmul"))]
    return [Result(name, kind, 0, 0, {}, 0, value, value) for name in names for kind, value in speedups.items()]


def takes_a_bf16_product(precision=None, rows=200):
    with imbrex.profile() as profile, torch.autocast("cpu", torch.bfloat16):
        imbrex.optimize(nn.Linear(300, 300), precision=precision)(torch.randn(rows, 300))
    return profile.native == {"linear": 1}


@pytest.mark.usefixtures("_with_amx")
def test_stock_keeps_its_matrix_unit_until_ours_won_every_product(monkeypatch):
    assert all("bf16" in workload.types for workload in workloads.products(2048, 2048, 2048, quick=False))
    assert not takes_a_bf16_product()
    won = products_timed(fp32=0.5, bf16=1.2, int8=0.8)
    assert cpu.has_verdicts(won)
    assert not cpu.has_verdicts(won[3:])
    assert "0.90x" in cpu.record([*won, *products_timed(bf16=0.9)[:1]])[0]
    assert not takes_a_bf16_product()
    assert len(cpu.record(won)) == 2
    assert takes_a_bf16_product()
    assert not takes_a_bf16_product(rows=2)
    assert not takes_a_bf16_product("int8")

    cpu.record(products_timed(bf16=0.9, int8=1.2))
    assert not takes_a_bf16_product()
    assert takes_a_bf16_product("int8")

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"})
    measured._is_faster.cache_clear()
    assert not takes_a_bf16_product("int8")


@pytest.mark.usefixtures("_with_amx")
def test_the_command_records_only_a_run_of_all_products(monkeypatch, capsys):
    def measure(workload, *_, **__):
        return [result for result in products_timed(bf16=1.2) if result.workload == workload.name]

    monkeypatch.setattr("imbrex._cli.bench.measure", measure)
    monkeypatch.setattr("imbrex._cli.bench._ceilings", lambda *_: {})
    assert main(["bench", "--only", "linear"]) == 0
    assert not takes_a_bf16_product()
    assert main(["bench", "--only", "linear", "matmul"]) == 0
    assert "bf16 products: 1.20x stock at worst, so optimize takes that work" in capsys.readouterr().out
    assert takes_a_bf16_product()


@pytest.mark.usefixtures("_with_amx")
def test_attention_has_a_verdict_of_its_own():
    def takes_attention():
        with imbrex.profile() as profile, torch.autocast("cpu", torch.bfloat16):
            imbrex.optimize(nn.MultiheadAttention(64, 2))(*torch.randn(3, 200, 2, 64), need_weights=False)
        return ATTENTION in profile.native

    def timed(speedup):
        names = [workload.name for workload in WORKLOADS if workload.name.startswith("attention")]
        return [Result(name, "bf16", 0, 0, {}, 0, speedup, speedup) for name in names]

    assert "bf16" in workloads.attention((1, 1, 8, 8), "attention", quick=True).types
    cpu.record(products_timed(bf16=1.2))
    assert not takes_attention()
    assert not cpu.has_verdicts(timed(1.2)[1:])
    assert "bf16 attention: 0.90x" in cpu.record([*timed(1.2), timed(0.9)[0]])[0]
    assert not takes_attention()
    cpu.record(timed(1.2))
    assert takes_attention()


def test_it_does_without_stocks_int8_product(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    assert _beside_int8() == ["onednn-int8"]
    monkeypatch.setattr("imbrex._torch_compat.int8_product", None)
    assert _beside_int8() == []
