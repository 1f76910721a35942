"""`make gpu-check`, rehearsed on the CPU."""

import re
import time
from pathlib import Path

import psutil
import pytest
from gpu_check import Check, Outcome
from helpers import run_script


def test_with_no_gpu_it_says_so():
    assert "finds no GPU here, so nothing was checked" in run_script("benchmarks/gpu_check.py", status=1).stderr


def test_a_rehearsal_ends_in_one_table(monkeypatch):
    monkeypatch.setenv("NETCARVE_DATA", "nowhere")
    done = run_script("benchmarks/gpu_check.py", "--rehearse", "--only", "throughput|94")
    rows = re.findall(r"(?m)^\| (.*) \| (.*) \| \d+ \| (.*) \|$", done.stdout)
    assert [outcome for _, outcome, _ in rows] == ["passed", "skipped"]
    assert rows[1][2].startswith("no CIFAR-10")
    ours, ratio, plain = map(float, re.findall(r"(?<= )\d[\d.]*", rows[0][2]))
    assert ratio == pytest.approx(ours / plain, rel=0.02, abs=0.01)
    assert "A rehearsal. no GPU" in done.stdout


def test_a_failure_is_named_and_a_hang_ends_with_its_children():
    with pytest.raises(Outcome) as failed:
        Check(Path(), time.monotonic() + 60, True).python("-c", "raise RuntimeError('CUDA error: no kernel image')")
    assert failed.value.args == ("FAILED", "RuntimeError: CUDA error: no kernel image")

    hang = "import subprocess; child = subprocess.Popen(['sleep', '60']); print(child.pid, flush=True); child.wait()"
    with pytest.raises(Outcome, match="TIMED OUT"):
        Check(Path(), time.monotonic() + 2, True).python("-c", hang)
    child = int(Path("output.txt").read_text().splitlines()[-1])
    time.sleep(0.2)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
