"""What --precision auto chooses on a CPU, and training through torch.compile."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, result, run_here, run_script

from lib.checkpoint import load_model
from lib.models import Card, build
from lib.training import precision

LENET = ("--model", "lenet300", "--limit-train", 256, "--limit-eval", 64, "--batch-size", 32, "--epochs", 1)
LENET_MACS = 784 * 300 + 300 * 100 + 100 * 10


def cpu_with(monkeypatch, native):
    monkeypatch.setattr(precision, "has_native_bf16", lambda: native)
    monkeypatch.setattr(precision, "MACS_FOR_BF16", 32 * LENET_MACS)


def weights(out, *flags):
    run_here("train_cifar.py", *flags, "--out", out)
    return load_model(out).state_dict()


@pytest.mark.parametrize(("native", "batch", "wanted"), [(True, 32, True), (True, 31, False), (False, 32, False)])
def test_bf16_is_for_a_cpu_that_has_it_and_a_step_that_is_large(native, batch, wanted, monkeypatch):
    cpu_with(monkeypatch, native)
    model = build(Card("lenet300", [*"0123456789"], 28, [0.0], [1.0]))
    assert precision.is_worth_bf16(model, model.example(batch)) == wanted


@pytest.mark.parametrize(("native", "meant", "other"), [(True, "bf16", "fp32"), (False, "fp32", "bf16")])
def test_a_run_that_resumes_on_another_cpu_keeps_its_precision(native, meant, other, monkeypatch):
    cpu_with(monkeypatch, native)
    weights("auto", *LENET, "--max-steps", 4)
    cpu_with(monkeypatch, not native)
    resumed = weights("auto", "--resume", "--max-steps", 8)
    assert_identical(resumed, weights(meant, *LENET, "--precision", meant))
    assert not all(map(torch.equal, resumed.values(), weights(other, *LENET, "--precision", other).values()))


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_pruning_under_ddp_gives_the_eager_weights(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("kernels").absolute()))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool of compilers takes longer to start than to work
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares a trial compilation for each instruction set
    monkeypatch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    flags = ("gradual", *LENET, "--lr", 0.05, "--sparsity", 0.5, "--latency-runtime", "pytorch")
    run_script("prune.py", *flags, "--out", "eager", processes=2)
    run_script("prune.py", *flags, "--out", "compiled", "--compile", processes=2)
    assert any(Path("kernels").rglob("*.so"))
    assert result("compiled")["sparsity"] == pytest.approx(0.5, abs=1e-3)
    eager, compiled = (
        torch.nn.utils.parameters_to_vector(load_model(run).parameters()) for run in ("eager", "compiled")
    )
    assert ((eager == 0) != (compiled == 0)).float().mean() < 1e-3
    assert (eager - compiled).norm() < 0.02 * eager.norm()
