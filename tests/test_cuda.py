"""The CUDA path: on all the GPUs there are, or else on simulated ones. What only hardware can show skips without it."""

import json
from pathlib import Path

import pytest
import tiny_runs
import torch
from helpers import ROOT, SMALL_SUPERNET, make_folder, result, run_script, sample_data, table
from tiny_runs import CHEAP, DATA, FACES, FEW, FROM, QUICK

from lib.checkpoint import load_model
from lib.classification import evaluate
from lib.data import BatchSpec, DataSpec, TrainingBatches, load_data
from lib.models import ModelSpec, starting_model, to_device
from lib.training import OptimizerSpec, Stepper, StepSpec, Supervised, build_optimizer

GPUS = torch.cuda.device_count()
COMMANDS = sorted(path.stem for path in ROOT.glob("prune_commands/*.py"))
needs_a_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")

PARTS = f"search_ga.py --supernet parts --population 2 --generations 1 {FEW} --latency-runtime pytorch"
TINY_RUNS = {name: line for name, line in tiny_runs.RUNS.items() if name != "profile"} | {  # `shipped` does more
    "gradual": f"{tiny_runs.RUNS['gradual']} --prunings 1",  # a step that moves masks reads more than the usual one
    "rigl": f"{tiny_runs.RUNS['rigl']} --update-every 3 --stop-fraction 1",
    "photos": f"train_cifar.py --dataset pictures --model wrn-10-0.25 --image-size 12 --augment hard {DATA} --sync-bn",
    "evaluate": "train_cifar.py --init photos --evaluate pictures",
    "half": f"train_cifar.py {FROM} --precision fp16 --accumulate 2 --clip-grad 1 --optimizer lamb",
    "parts": f"train_supernet.py --space model {FROM} {FEW} --train-macs 50%",
    "front": f"{PARTS} --front 2",
    "choices": f"train_supernet.py --config nas-bench-macro-short --dataset sample --image-size 8 {DATA} {FEW}",
    "vit": f"train_cifar.py --model timm:test_vit --image-size 32 {DATA}",
    "heads": f"prune.py channels --init vit {DATA} {FEW} --max-macs 70%",
    "bounded": f"search_ga.py --init vit {DATA} {FEW} --evaluations 2 --latency-samples 2 --latency-runtime pytorch",
    "timed": f"prune.py channels {FROM} {CHEAP} --max-latency-ms 1000",
    "swept": f"prune.py gradual {FROM} --prunings 1 --sparsity 0.5 0.8",
    "gathered": "profile_model.py --results swept",
    "shipped": f"profile_model.py channels --dataset sample --limit-eval 32 --export int8 {FEW} {QUICK}",
    "faces": f"profile_model.py narrow --evaluate other-discs --labels discs --limit-eval 4 {QUICK}",
}
# These add no collective to the others, so one simulated GPU will do.
VARIANTS = ("student", "table", "redrawn", "sweep", "gates", "compare", "half", "choices", "vit", "heads", "swept")
VARIANTS += ("tied", "oneshot", "scan", "timed", "front", "narrow")
VARIANTS += ("bounded", "gathered", "shipped", "faces")


def on_gpus(script, *flags, processes=1):
    if GPUS:
        return run_script(script, *flags, processes=processes, cuda=True)
    return run_script("tests/simulated_cuda.py", ROOT / script, *flags, processes=processes)


def on_every_gpu(runs, simulated=2):
    """Command lines, by the names of their folders. They share one torchrun, since each start takes some seconds."""
    Path("runs.json").write_text(json.dumps(runs))
    on_gpus("tests/gpu_runs.py", processes=GPUS or simulated)


def top1_on_the_cpu(folder):
    return evaluate(load_model(folder), sample_data().test).top1


def test_every_script_and_command_runs_under_torchrun():
    started = {line.split()[line.startswith("prune.py")].removesuffix(".py") for line in TINY_RUNS.values()}
    assert started == {*COMMANDS, *(path.stem for path in ROOT.glob("*.py"))} - {"prune"}
    tiny_runs.write_inputs()
    make_folder("pictures", {"red": 20, "blue": 20})
    one_each = f"{FACES} --batch-size {max(GPUS, 4)}"
    runs = {name: line.replace(FACES, one_each) for name, line in TINY_RUNS.items()}
    on_every_gpu({name: line for name, line in runs.items() if name not in VARIANTS})
    on_every_gpu({name: runs[name] for name in VARIANTS}, simulated=1)
    assert all(result(name) for name in TINY_RUNS)


def test_every_call_of_the_library_takes_a_module_on_a_gpu():
    on_gpus("tests/api_on_gpus.py")
    assert Path("exported/model.int8.onnx").is_file()


def test_a_detectors_search_runs_on_more_ranks_than_it_has_candidates(stored):
    tiny_runs.write_inputs()
    search = f"search_ga.py --init {stored / 'detector'} {FACES} --val-fraction 0.2 --max-macs 80% --evaluations 1"
    on_every_gpu({"run": f"{search} --remove channels --calibration-images 4 --latency-runtime pytorch"})
    assert result("run")["macs"] <= 0.8 * result("run")["start_macs"]
    assert [*Path("run").glob("distilled-*/model.pt")]


@pytest.mark.parametrize(
    "flags",
    ["--precision auto", "--precision fp16 --ema 0.9", pytest.param("--compile", marks=needs_a_gpu)],
)
def test_a_resumed_model_scores_alike_on_the_cpu(flags):
    model = "lenet5" if GPUS else "lenet300"  # a CPU's convolutions are very slow in fp16
    flags = ("--model", model, "--batchnorm", "--lr", 0.05, "--epochs", 2, "--limit-train", 1024, *flags.split())
    on_gpus("train_cifar.py", *flags, "--batch-size", 32, "--max-steps", 40, "--out", "run")
    on_gpus("train_cifar.py", "--resume", "--max-steps", 999, "--out", "run")
    assert result("run")["top1"] > 50
    assert top1_on_the_cpu("run") == pytest.approx(result("run")["top1"], abs=0.5)


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_ranks_hold_identical_weights_over_nccl():
    on_gpus("tests/ranks.py", "--sync-bn", processes=2)
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second


@needs_a_gpu
def test_a_step_never_waits_for_the_device():
    device = torch.device("cuda", 0)
    data = load_data(DataSpec(limit_train=512), device)
    model = to_device(starting_model(ModelSpec("resnet20"), data), device)
    stepper = Stepper(model, Supervised(), build_optimizer(model, OptimizerSpec()), lambda _: 1.0, StepSpec())
    batches = TrainingBatches(data, BatchSpec()).epoch(0)
    stepper(next(batches), 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = stepper(next(batches), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss"].isfinite()


@needs_a_gpu
def test_pruned_and_searched_models_learn_and_score_alike_on_the_cpu():
    runs = {command: f"prune.py {command} --batchnorm --sync-bn --epochs 3" for command in COMMANDS}
    supernet = f"train_supernet.py {' '.join(map(str, SMALL_SUPERNET))} --limit-train 4096 --sync-bn"
    on_every_gpu(runs | {"supernet": supernet, "search": "search_ga.py --supernet supernet --max-macs 50%"})
    assert min(result(name)["top1"] for name in (*COMMANDS, "search")) > 60
    for command in COMMANDS:
        assert top1_on_the_cpu(command) == pytest.approx(result(command)["top1"], abs=0.5)


@needs_a_gpu
def test_a_detector_learns_and_its_export_scores_alike(discs, other_discs):
    Path("discs").symlink_to(discs)
    Path("other-discs").symlink_to(other_discs)
    data, training = (
        "--labels discs --evaluate other-discs --image-size 64",
        "--batch-size 8 --optimizer adam --lr 3e-3",
    )
    trained = f"train_retinaface.py {data} {training} --epochs 30 --workers 0 --sync-bn"
    on_every_gpu({"run": trained, "profile": f"profile_model.py run {data} --export onnx"})
    assert result("profile")["exports"]["onnx"]["ap"] == pytest.approx(result("run")["ap"], abs=1)
    assert result("run")["ap"] > 50


@needs_a_gpu
def test_a_profile_has_cuda_times_and_memory(lenet_run):
    on_gpus("profile_model.py", lenet_run, "--dataset", "sample", "--export", "int8", "pt2", "--out", "run")
    convolutions = [row for row in table("run/layers.csv") if row["type"] == "Conv2d"]
    assert min(float(row[key]) for row in convolutions for key in ("cuda_ms", "memory_bytes")) > 0
    assert [row["top1"] for row in result("run")["models"]] == pytest.approx([result(lenet_run)["top1"]] * 4, abs=1)
