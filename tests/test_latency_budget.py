"""A search within milliseconds. The clock is a made-up one, except where only the bookkeeping is checked."""

import json
from pathlib import Path

import pytest
from helpers import TINY, in_process, prune, result, run_script, table

from lib.export.runtimes import OnnxModel, OpenVinoModel
from lib.profiling import count, latency
from lib.utils import UserError

SEARCH = ("--population", 6, "--generations", 1, "--calibration-images", 128, "--latency-samples", 8)


@pytest.fixture
def clock(monkeypatch):
    """A tenth of a millisecond a block, and one for every million MACs. `slow` architectures take twice that."""

    def milliseconds(model):
        arch = model.card.options["arch"]
        usual = 0.1 * sum(depth for depth, _ in arch) + count(model, model.example())["macs"] / 1e6
        return usual * (2 if arch in slow else 1)

    slow = []
    monkeypatch.setattr(latency, "latencies_ms", lambda models, *_, **__: [*map(milliseconds, models)])
    return slow


def test_the_formula_steers_the_search_and_a_winner_that_is_timed_too_slow_loses(clock, supernet_run):
    flags = ("--supernet", supernet_run, *SEARCH, "--max-latency-ms", "50%")
    first = in_process("search_ga.py", *flags, "--out", "first")
    assert first["max_latency_ms"] == pytest.approx((0.7 + first["start_macs"] / 1e6) / 2)
    rows = table("first/candidates.csv")
    times = [0.1 * sum(depth for depth, _ in json.loads(row["arch"])) + int(row["macs"]) / 1e6 for row in rows]
    assert 0.8 * first["max_latency_ms"] < max(times) < 1.1 * first["max_latency_ms"]
    assert first["latency_ms"] <= first["max_latency_ms"]

    clock.append(first["arch"])
    second = in_process("search_ga.py", *flags, "--out", "second")
    assert second["arch"] != first["arch"]
    assert second["latency_ms"] <= second["max_latency_ms"]
    assert (
        in_process("search_ga.py", "--resume", "--out", "first")["arch"] == first["arch"]
    )  # its timings are on record

    with pytest.raises(UserError, match="the smallest network takes"):
        in_process("search_ga.py", *flags, "--max-latency-ms", 0.5)
    assert not Path("run").exists()


def test_two_ranks_search_within_onnx_runtimes_timings(stored):
    flags = ("--max-latency-ms", 1000, "--latency-runtime", "onnx", "--latency-samples", 1, "--population", 2)
    run_script("search_ga.py", "--supernet", stored / "supernet", *flags, "--out", "run", processes=2)
    ((arch, ms),) = json.loads(Path("run/latency.json").read_text())["confirmed"]
    assert (arch, ms) == (result("run")["arch"], result("run")["latency_ms"])


@pytest.mark.parametrize(("runtime", "kind"), [("int8", OnnxModel), ("openvino-int8", OpenVinoModel)])
def test_pruning_is_timed_in_the_runtime_that_is_asked_for(runtime, kind, lenet_run, monkeypatch, capsys):
    monkeypatch.setattr(latency, "latencies_ms", lambda models, *_, **__: [1 + isinstance(m, kind) for m in models])
    found = prune("gradual", "--init", lenet_run, *TINY, "--epochs", 0, "--latency-runtime", runtime)
    assert found["start_latency_ms"] == found["latency_ms"] == 2
    assert "no faster than its start: it has 100% of the MACs, and dense kernels" in capsys.readouterr().out
