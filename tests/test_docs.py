"""The README's commands run, and the docs' flags and links exist."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
import zoo_networks
from helpers import (
    ROOT,
    block_with,
    code_blocks,
    environment,
    make_folder,
    parser_and_main,
    picture,
    result,
    run_here,
    run_script,
    sample_folder,
    table,
)
from torch import nn

from lib import api
from lib.checkpoint import load_model

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
IN_PYTORCH = ("--latency-runtime", "pytorch")
SMALL_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
# Added to the README's commands, so that they take seconds.
SHORT = {
    "train_supernet.py": ("--limit-train", 256, "--limit-eval", 64, "--epochs", 1, "--calibration-images", 64),
    "search_ga.py": ("--population", 3, "--generations", 1, "--calibration-images", 64),
    "prune.py": ("--limit-train", 128, "--limit-eval", 64, "--calibration-images", 64),
    "profile_model.py": ("--limit-eval", 64, "--calibration-images", 16, "--batches", 1, "--seconds", 0.01),
}


def commands(text):
    """Each line that runs one of the scripts, as its launcher's words, the script and its flags."""
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for at, word in enumerate(words):
            if word.endswith(".py") and "/" not in word and (ROOT / word).is_file():
                yield words[:at], word, words[at + 1 :]
                break


def test_the_readmes_steps_are_the_demo_and_they_run():
    steps = list(commands("\n".join(code_blocks("README.md", "bash"))))
    dry = subprocess.run(["make", "-n", "demo", "PROCESSES=4"], cwd=ROOT, capture_output=True, text=True, check=True)
    assert [step[1:] for step in steps] == [step[1:] for step in commands(dry.stdout)]
    printed = ""
    for launcher, script, flags in steps:
        processes = int(launcher[-1].partition("=")[2] or 1)
        bounded = ("--evaluations", 2, "--latency-samples", 1, *IN_PYTORCH) * ("--max-drop" in flags)
        launch = partial(run_script, processes=2) if processes > 1 else run_here
        printed += launch(script, *flags, *SHORT[script], *bounded).stdout
    rows = result("runs/profile_model/latest")["models"]
    assert [row["format"] for row in rows] == ["pytorch", "onnx", "int8"] * 3
    assert rows[0]["macs"] >= 2 * rows[3]["macs"] > 2 * rows[6]["macs"]
    assert re.search(r"(?m)^pruned +int8 ", printed)
    assert result("runs/search_ga/latest")["val_drop"] <= 2
    for block in code_blocks("README.md", "python"):
        exec(block, {})


def test_the_readmes_first_command_names_a_file(lenet_run):
    """From a small model in the Hub model's place."""
    sample_folder("photos")
    ((_, script, flags),) = commands(code_blocks("README.md", "sh")[0])
    done = run_here(script, *flags, "--init", lenet_run, "--evaluations", 2, "--latency-samples", 1, *IN_PYTORCH)
    assert Path(re.search(r"(?m)^ship (.*): ", done.stdout)[1]).is_file()


def tiny_hub_model(name):
    torch.manual_seed(0)
    if "dinov2" in name:
        return zoo_networks.transformers_model("dinov2", "", patch_size=8, image_size=32, **SMALL_VIT)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    net = zoo_networks.transformers_model(
        "detr", "ForObjectDetection", backbone_config=backbone, num_queries=4, **sizes
    )
    net.class_labels_classifier.bias.data[0] = 9
    return net


@pytest.mark.parametrize("recipe", range(3))
def test_the_recipes_for_other_tasks_run(recipe, monkeypatch):
    """Tiny networks and pictures stand in for the published ones, and the searches are short."""
    for folder in ("boxes/images", "boxes/labels", "photos"):
        Path(folder).mkdir(parents=True)
    for number in range(20):
        for folder in ("boxes/images", "photos"):
            picture((12 * number, 90, 90), number, (40 + number % 2 * 8, 32)).save(f"{folder}/{number}.png")
        Path(f"boxes/labels/{number}.txt").write_text("0 0.5 0.5 0.5 0.5")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    monkeypatch.setattr(transformers.AutoImageProcessor, "from_pretrained", lambda *_, **__: processor)
    for kind in (transformers.AutoModel, transformers.AutoModelForObjectDetection):
        monkeypatch.setattr(kind, "from_pretrained", tiny_hub_model)
    segmenter = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.Conv2d(32, 4, 1))
    monkeypatch.setattr("torchvision.models.segmentation.lraspp_mobilenet_v3_large", lambda weights: segmenter)
    fastest, prune_channels = api.fastest, api.prune_channels
    monkeypatch.setattr(api, "fastest", partial(fastest, runtime="pytorch", evaluations=1, remove="resolution"))
    monkeypatch.setattr(api, "prune_channels", lambda net, batches, **_: prune_channels(net, batches))
    exec(code_blocks("docs/any-task.md", "python")[recipe], {})
    assert len([*Path().glob("fast-*/model.*")]) == 1


def test_the_docs_network_of_choices_trains_and_is_searched():
    Path("blocks.py").write_text(code_blocks("docs/supernets.md", "python")[0])
    for _, script, flags in commands(code_blocks("docs/supernets.md", "sh")[0]):
        run_here(script, *flags, *SHORT[script])
    assert result("runs/search_ga/latest")["macs"] <= result("runs/train_supernet/latest")["macs"] / 2


def test_a_copy_prunes_a_network_of_ones_own_by_a_score_of_ones_own():
    make_folder("photos", {"red": 20, "blue": 20})
    Path("mine.py").write_text(code_blocks("docs/extending.md", "python")[0])
    Path("prune_commands").symlink_to(ROOT / "prune_commands")
    copying, (_, script, *flags) = map(str.split, code_blocks("docs/extending.md", "sh")[0].splitlines())
    subprocess.run(copying, check=True)
    run_script(Path(script).absolute(), *flags)
    found = result("runs/my_pruning/latest")
    assert (found["top1"], found["sparsity"]) == (100, pytest.approx(0.8, abs=0.01))


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    inline = re.findall(r"`((?:python )?\w+\.py [^`]*--config [^`]*)`", text)
    for _, script, flags in commands("\n".join([*code_blocks(page, "bash"), *inline])):
        parser_and_main(script, flags)[0].read(flags)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", Path(path).read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_docs_task_and_space_train_prune_export_and_search():
    """They are added to a copy of the checkout, as the page says."""
    for source in (*ROOT.glob("*.py"), ROOT / "lib", *ROOT.glob("*_commands")):
        (shutil.copytree if source.is_dir() else shutil.copy)(source, source.name)
    task, space = (block_with("docs/extending.md", text) for text in ("class Brightness", "class Widths"))
    Path("lib/tasks/brightness.py").write_text(task)
    Path("lib/nas/widths.py").write_text(space)
    for table_file, start, line, entry in (
        ("lib/tasks/table.py", '{"classifier"', "from .brightness import Brightness", '"brightness": Brightness'),
        ("lib/nas/supernet.py", '{"resnet_nas"', "from .widths import Widths", '"widths": Widths'),
    ):
        text = Path(table_file).read_text().replace(start, f"{{{entry}, {start[1:]}")
        Path(table_file).write_text(text.replace("from ..utils", f"{line}\nfrom ..utils"))
    lines = "".join(block for block in code_blocks("docs/extending.md", "sh") if "$data" in block)
    lines = lines.replace("$data", re.search('data="(.*)"', lines)[1] + " --workers 0")
    lines += "train_cifar.py --init runs/train_cifar/latest --predict photos --out predicted\n"
    lines += "profile_model.py --results runs/train_cifar runs/prune --out table"
    make_folder("photos", {"red": 1})
    steps = [[script, *flags, *IN_PYTORCH * (script == "search_ga.py")] for _, script, flags in commands(lines)]
    driver = f"import runpy, sys\nfor sys.argv in {steps}: runpy.run_path(sys.argv[0], run_name='__main__')"
    subprocess.run([sys.executable, "-c", driver], env=environment(), check=True)

    images, labels = runpy.run_path("lib/tasks/brightness.py")["pictures"]()[1].tensors
    winner = runpy.run_path("lib/nas/widths.py")["net"](1, 3, **result("runs/search_ga/latest")["arch"])
    for run, net in (("train_cifar", None), ("prune", None), ("search_ga", winner)):
        error = float((load_model(f"runs/{run}/latest", net)(images).detach()[:, 0] - labels).abs().mean())
        assert result(f"runs/{run}/latest")["mae"] == pytest.approx(error, rel=1e-3)
        assert error < (labels - labels.median()).abs().mean() / 2
    assert result("runs/search_ga/latest")["macs"] <= result("runs/train_supernet/latest")["macs"] / 2
    assert float(table("predicted/predictions.csv")[0]["brightness"]) > 0
    assert f"{result('runs/prune/latest')['mae']:.3g}" in Path("table/results.md").read_text()
    exports = result("runs/profile_model/latest")["exports"]
    assert exports["onnx"]["mae"] == pytest.approx(result("runs/prune/latest")["mae"], rel=1e-3)
