"""Running the scripts as users do, and reading what they write."""

import csv
import gc
import importlib
import io
import json
import os
import random
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageDraw
from processes import start

from lib import nas
from lib.checkpoint import load_model
from lib.data import DataSpec, load_data
from lib.models import Card, build, read_weights, to_device
from lib.nas.candidates import Score
from lib.tasks import ClassifierTask, PictureSpec, StartSpec, read_start
from lib.training import Supervised
from lib.utils.checkpoint_files import read_tensors

ROOT = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")
SMALL_SUPERNET = ("--limit-train", 256, "--limit-eval", 200, "--batch-size", 64, "--calibration-images", 128)
THIN_SPACE = {"planes": [2, 4], "depths": [[1, 2], 1], "scales": [1, 2], "kernels": [3, 5]}
SMALL_CLASSIFIER = ("--model", "lenet300", "--limit-train", 512, "--limit-eval", 200, "--epochs", 1, "--lr", 0.02)
TINY = ("--limit-train", 128, "--limit-eval", 64, "--batch-size", 32, "--image-size", 16, "--no-test-curve")
EVERY_TECHNIQUE = {
    "weight_quantization": {
        "shared_parameters": {"enabled": True, "schedule_offset": 1, "rounding": "stochastic"},
        "different_groups": {"all": {"params": {"start_bits": 6, "target_bits": 4, "quantization_period": 2}}},
    },
    "activation_quantization": {
        "shared_parameters": {"enabled": True, "schedule_offset": 2, "range_calibration": "static"},
        "different_groups": {"all": {"params": {"bits": 8}}},
    },
    "channel_pruning": {
        "shared_parameters": {"enabled": True, "schedule_offset": 2, "method": "topk"},
        "different_groups": {"a": {"params": {"dense_ratio": 0.5}, "modules": ["conv2"], "related_modules": [["fc1"]]}},
    },
    "sparse_pruning": {
        "shared_parameters": {"enabled": True, "schedule_offset": 1},
        "different_groups": {"a": {"params": {"dense_ratio": 0.5}, "modules": ["fc"]}},
    },
}


def one_node(processes):
    """torchrun's flags, or none for a single process."""
    return ["--standalone", f"--nproc_per_node={processes}"] if processes > 1 else []


def environment(cuda=False):
    """Subprocesses may cache bytecode, or each would compile all of lib again."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | ({} if cuda else {"CUDA_VISIBLE_DEVICES": ""})


def run_script(script, *flags, processes=1, cwd=".", status=0, cuda=False, cold=False):
    """A script as a real process: for several ranks, crashes, and what a new interpreter must be able to do."""
    with tempfile.TemporaryDirectory() as folder:
        outputs, words = (Path(folder, "out"), Path(folder, "err")), [ROOT / script, *flags]
        process = start(words, environment(cuda), *outputs, one_node(processes), cwd, cold or cuda)
        try:
            done = subprocess.CompletedProcess(words, process.wait(600), *(path.read_text() for path in outputs))
        finally:
            kill_tree(process)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_here(script, *flags, cwd=".", status=0):
    """As `run_script`, from `__main__` to the exit status, but inside this process, which spares its start-up."""
    out, err, handler, code = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM), 0
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.chdir(cwd)
        patch.setattr(sys, "argv", [*map(str, (script, *flags))])
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(gc, "freeze", lambda: None)  # the garbage of earlier tests would stay for ever
        try:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        except SystemExit as stop:
            code = stop.code
        finally:
            signal.signal(signal.SIGTERM, handler)
    if code:
        gc.collect()  # lets go of the folder's lock, as the end of a process would
    assert code == status, out.getvalue() + err.getvalue()
    return subprocess.CompletedProcess(script, code, out.getvalue(), err.getvalue())


def refused(script, *flags):
    """The one line with which a script refuses a mistake."""
    (line,) = run_here(script, *flags, status=2).stderr.splitlines()
    return line


def parser_and_main(script, words):
    """Those that the script has for these words. A subcommand is taken from the list."""
    module = importlib.import_module(script.removesuffix(".py"))
    if script == "search_ga.py":
        return module.load(words)
    return module.load(words.pop(0)) if script == "prune.py" else (module.flags(), module.main)


def in_process(script, *words):
    """A script's `main` inside this process. Returns the result, and raises a UserError for a mistake."""
    if "--out" not in words:
        shutil.rmtree("run", ignore_errors=True)
    words = [*map(str, words), *([] if "--out" in words else ["--out", "run"])]
    parser, main = parser_and_main(script, words)
    main(parser.read([*words, "--device", "cpu"]))
    return result(words[words.index("--out") + 1])


prune = partial(in_process, "prune.py")


def evolved(space, fitness, budget, spec, starts=()):
    """The candidates of search_ga.py's genetic algorithm, under a function from networks to their numbers or Scores."""

    def score(networks):
        scores = (value if isinstance(value, Score) else Score(value) for value in fitness(networks))
        return [
            nas.Candidate(genes, 0, value, *space.cost(genes)) for genes, value in zip(networks, scores, strict=True)
        ]

    return importlib.import_module("search_ga").evolve(nas.Breeder(space, budget, spec.seed, starts), score, spec)


def subnet_losses(space, sampler, **options):
    """The objective of train_supernet.py under one of its samplers, by its name, with an epoch in each step."""
    script = importlib.import_module("train_supernet")
    subnets = nas.StepSampler(partial(getattr(script, sampler), **options), space, 0, 1)
    return script.SubnetLosses(space, subnets, Supervised())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def block_with(page, text):
    (block,) = (block for block in code_blocks(page, "python") if text in block)
    return block


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def kill_tree(process):
    if process.poll() is not None:
        return
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
    process.wait()


@contextmanager
def running_until(condition, script, *flags, processes=1, cold=False):
    """Start a script, and enter the block once the condition holds. Leaving it kills every process with SIGKILL."""
    process = start([ROOT / script, *flags], environment(), "output.txt", "output.txt", one_node(processes), cold=cold)
    try:
        deadline = time.monotonic() + 300
        while not condition():
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{script} never got there:\n{Path('output.txt').read_text()}")
            time.sleep(0.01)
        yield process
    finally:
        kill_tree(process)


def logged(folder, text):
    log = Path(folder, "log.txt")
    return lambda: log.exists() and text in log.read_text()


def result(folder):
    return json.loads(Path(folder, "result.json").read_text(), parse_constant=pytest.fail)


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def last_state(folder):
    return read_tensors(Path(folder, "last.pt"))


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@cache
def sample_data(**spec):
    return load_data(DataSpec(**spec), CPU)


def open_supernet(run, model=None):
    """A supernet's space, and the task of its data."""
    weights = read_weights(str(run))
    split, name = weights.notes["split"], nas.space_name(weights)
    start = read_start(StartSpec(model, str(run), dataset=split["dataset"]))
    task = ClassifierTask(PictureSpec(DataSpec(**split)), start, CPU)
    return nas.SPACES[name].from_note(to_device(task.new_model(), CPU).eval(), weights.notes[name]), task


def resnet_space(choices, size=32, classes=10, **options):
    """The space of a fresh supernet."""
    names, options = [*map(str, range(classes))], choices.options(choices.largest()) | options
    return nas.ResNetSpace(build(Card("resnet_nas", names, size, [0.5] * 3, [0.25] * 3, options=options)), choices)


def randomise_norms(model):
    """Fresh BatchNorm layers are the identity, or zero, and would hide most mistakes."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                torch.nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                torch.nn.init.normal_(tensor, std=0.1)
    return model


def picture(colour, seed=0, size=(40, 32)):
    noise = np.random.default_rng(seed).integers(-20, 20, (size[1], size[0], 3))
    return Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8))


def make_folder(root, counts, colours=((220, 30, 30), (30, 30, 220), (30, 220, 30))):
    """`counts` maps paths such as train/red to a number of pictures. Each class name has a colour."""
    names = list(dict.fromkeys(Path(path).name for path in counts))
    for path, count in counts.items():
        Path(root, path).mkdir(parents=True)
        for index in range(count):
            seed = zlib.crc32(f"{root}/{path}/{index}".removeprefix(f"{Path.cwd()}/").encode())
            picture(colours[names.index(Path(path).name)], seed).save(Path(root, path, f"{index}.png"))
    return Path(root)


def sample_folder(root, per_class=12, classes=range(10), first=0):
    """Pictures of the bundled sample's test set, in a folder for each class. Sorted, the names have another order."""
    data = sample_data()
    for label in classes:
        (folder := Path(root, data.classes[label].replace("/", "_"))).mkdir(parents=True)
        for index in (data.test.labels == label).nonzero()[first : first + per_class, 0].tolist():
            Image.fromarray(data.test.images[index, :, :, 0].numpy()).save(folder / f"{index}.png")
    return Path(root)


def make_discs(folder, seed=0):
    """A data set whose faces are yellow discs."""
    rng, lines = random.Random(seed), []
    (folder / "images" / "an event").mkdir(parents=True)
    for number in range(32):
        picture, side = Image.new("RGB", (80 + number, 72), (20, 40, 90)), rng.randint(18, 30)
        x, y = rng.randint(0, 48), rng.randint(0, 40)
        ImageDraw.Draw(picture).ellipse((x, y, x + side, y + side), fill="yellow")
        picture.save(folder / "images" / "an event" / f"{number}.PNG")
        lines += [f"# an event/{number}.PNG", f"{x} {y} {side} {side}" + f" {x + side / 2} {y + side / 2} 0" * 5]
    (folder / "label.txt").write_text("\n".join(lines))
    return folder


@torch.no_grad()
def stored_outputs(folder):
    """A model's outputs for images that no version of any library draws differently."""
    model = load_model(folder)
    images = torch.arange(model.example(2).numel()).view_as(model.example(2)) * 37 % 256 / 255
    return model(images)


def predicted_alone(folder, *words):
    """The cells of each line that a folder's predict.py prints, where neither PyTorch nor netcarve can be imported."""
    blocked = "import runpy, sys; sys.modules.update(torch=None, lib=None, onnx=None); sys.argv.pop(0)"
    command = [sys.executable, "-c", f"{blocked}; runpy.run_path(sys.argv[0], run_name='__main__')"]
    done = subprocess.run([*command, Path(folder, "predict.py"), *words], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return [line.split("\t") for line in done.stdout.splitlines()]
