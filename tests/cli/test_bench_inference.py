"""What `imbrex bench` reports of generation and encoding, never how fast they were."""

import json
from dataclasses import replace

import imbrex
import models
import pytest
import torch
from imbrex._cli import main
from imbrex._cli.bench import WORKLOADS, cpu, decoding, inference_jobs
from imbrex._cli.bench.measure import Result, _warmed_up, measure
from imbrex._cli.bench.timing import Effort, Probe
from reference import ATTENTION

INFERENCE = [workload for workload in WORKLOADS if workload.is_inference]


@pytest.fixture(autouse=True)
def _small_caches(monkeypatch):
    monkeypatch.setattr(decoding, "_BYTES_BEYOND_CACHES", 1 << 18)


def test_each_type_of_a_matmul_runs_on_imbrex_and_rounds_as_its_name_says():
    workload, results = decoding.matmul(8, 256, 256), {}
    for kind in workload.types:
        step = _warmed_up(workload, kind, "imbrex")
        with imbrex.profile() as profile:
            results[kind] = step().float()
        assert profile.native == {"linear": 1}
    errors = {kind: (result - results["fp32"]).norm() / results["fp32"].norm() for kind, result in results.items()}
    assert errors["int8"] < 0.02
    assert 1e-3 < errors["8-bit"] < 0.02 < errors["4-bit"] < 0.2


def test_attention_goes_through_more_keys_than_the_caches_hold(monkeypatch):
    workload, keys = decoding.attention(batch=2, heads=4, key_heads=2, length=64, head_size=32), set()
    torch.testing.assert_close(*(_warmed_up(workload, "fp32", name)() for name in ("imbrex", "stock")))
    monkeypatch.setattr(imbrex.functional, ATTENTION, lambda _, key, *__, **___: keys.add(key.data_ptr()))
    step = workload.build("imbrex", "fp32")
    for _ in range(9):
        step()
    assert len(keys) * workload.bytes_moved("fp32") == 1 << 18


def test_narrow_weights_race_the_faster_of_stocks_types(monkeypatch):
    seconds = {"ceiling": 1, "fp32 stock": 8, "bf16 stock": 6}
    turns = lambda steps, _: {name: [seconds.get(name, 2)] for name in steps}  # noqa: E731
    monkeypatch.setitem(measure.__globals__, "take_turns", turns)
    results = measure(decoding.matmul(1, 256, 256), Probe(print, 256 * 256), Effort(1, 0, 0), compiles=False)
    assert [(result.rival, result.speedup) for result in results] == [("stock", 4), *[("stock-bf16", 3)] * 4]
    assert [result.share for result in results] == [bits / 8 / 2 for bits in (32, 16, 8, 8.5, 4.5)]


def test_the_verdicts_on_stocks_matrix_unit_ignore_these_rows(monkeypatch):
    def timed(workloads, speedup):
        return [Result(workload.name, "bf16", 0, 0, {}, 0, speedup, speedup) for workload in workloads]

    monkeypatch.setattr("imbrex._runtime.matrix_units.stock_has_unit", lambda dtype: dtype == torch.bfloat16)
    training = timed([workload for workload in WORKLOADS if not workload.is_inference], 1.2)
    assert not cpu.has_verdicts(timed(INFERENCE, 1.2))
    for results in training, training + timed(INFERENCE, 0.5):
        assert cpu._least_speedups(results) == {("gemm", "bf16"): 1.2, ("attention", "bf16"): 1.2}


@pytest.mark.slow
def test_the_table_and_the_page_give_each_jobs_rate(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(inference_jobs, "llama_135m", lambda: models.llama()[0])
    monkeypatch.setattr(inference_jobs, "_minilm", lambda: models.bert()[0].base_model)
    jobs = [replace(inference_jobs._decoding(2, 3), types=("fp32", "4-bit"))]
    jobs += [replace(inference_jobs.INFERENCE_JOBS[-1], types=("fp32",))]
    operators = [decoding.attention(batch=1, heads=2, key_heads=1, length=64, head_size=32)]
    monkeypatch.setattr("imbrex._cli.bench.WORKLOADS", operators + jobs)
    monkeypatch.setattr("imbrex._cli.bench.page.INFERENCE_JOBS", jobs)
    monkeypatch.setattr("imbrex._cli.bench.page.DECODING_OPERATORS", operators)
    files = [
        f"--{flag}={tmp_path / name}" for flag, name in (("json", "a.json"), ("markdown", "a.md"), ("plot", "a.svg"))
    ]
    assert main(["bench", "--quick", "--only", "coding", *files]) == 0
    assert "ms, inference" in capsys.readouterr().out
    results = {(r["workload"], r["type"]): r for r in json.loads((tmp_path / "a.json").read_text())["results"]}
    page, narrow = (tmp_path / "a.md").read_text(), results["decoding, batch 2", "4-bit"]
    assert f"| {6 / narrow['seconds']['imbrex']:,.0f} ({narrow['speedup']:.2f}x) |" in page
    assert all(words in page for words in ("sentences/s", "| decoding attention 1x2x64x32 | bf16 |"))
    assert "## Operators\n" not in page
