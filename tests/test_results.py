"""What result.json says of its run, and profile_model.py --results."""

import json
import re
import shutil
import statistics
from pathlib import Path

import pytest
import yaml
from helpers import TINY, in_process, prune, refused, result, run_here, table
from markdown_it import MarkdownIt
from PIL import Image

from lib.runs import mean_table, read_results
from lib.utils import header

IDENTITY = ("script", "method", "model", "dataset", "seed")


def write_run(folder, figures, **settings):
    """A finished run, as release 0.1 wrote them: its result does not say what it is."""
    Path(folder).mkdir(parents=True)
    settings = {"command": "gradual", "model": "lenet5", "dataset": "mnist", "seed": 0, "lr": 0.1} | settings
    Path(folder, "config.yaml").write_text(header("prune.py") + yaml.safe_dump(settings))
    Path(folder, "result.json").write_text(json.dumps(figures))


def rendered(path):
    """The cells of a Markdown table, as a CommonMark renderer shows them. All must be plain text."""
    rows = []
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(Path(path).read_text()):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text"}
            rows[-1].append("".join(child.content for child in token.children))
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def test_a_sweep_becomes_a_table_of_means_with_each_run_counted_once(renders):
    flags = ("--method", "set", "--update-every", 2, "--sparsity", 0.5, 0.9, "--seed", 3, "--repeats", 2)
    swept = prune("sparse", *TINY, "--epochs", 1, "--pretrain-epochs", 1, *flags, "--out", "runs/sweep")
    assert [result("runs/sweep/seed-4/sparsity=0.9")[key] for key in IDENTITY] == [
        "prune.py", "sparse set", "lenet5", "sample", 4
    ]  # fmt: skip
    assert [swept[key] for key in IDENTITY] == ["prune.py", "sparse set", "lenet5", "sample", 3]
    in_process("profile_model.py", "--results", "runs", "runs/sweep/seed-3", "runs/prune/latest", "--out", "table")
    rows = table("table/results.csv")
    assert sorted((row["seed"], row["flag_sparsity"]) for row in rows) == [(s, t) for s in "34" for t in ("0.5", "0.9")]
    for shown, target in zip(rendered("table/results.md"), ("sparsity=0.5", "sparsity=0.9"), strict=True):
        top1 = [run["top1"] for run in swept["runs"] if run["target"] == target]
        assert (shown["setting"], shown["runs"]) == (target, "2")
        assert shown["top-1 (%)"] == f"{statistics.mean(top1):.2f} ± {statistics.stdev(top1):.2f}"
    assert Image.open("table/results.png").width > 500


def test_the_runs_of_release_one_are_gathered_as_they_are(stored):
    shutil.copytree(stored / "supernet", "supernet")  # where the stored searches look for it
    runs = read_results(stored).set_index("folder")
    assert len(runs) == len([*stored.glob("*/result.json")])
    for name, wanted in {
        "classifier": ["train_cifar.py", "train", "wrn-10-0.25", "sample", 0],
        "rigl": ["prune.py", "sparse rigl", "wrn-10-0.25", "sample", 0],
        "search": ["search_ga.py", "ga", "resnet_nas", "sample", 0],
        "detector": ["train_retinaface.py", "train", "retinaface-mobilenet0.25", "discs", 0],
    }.items():
        assert runs.loc[str(stored / name), [*IDENTITY]].tolist() == wanted
    assert runs.loc[str(stored / "admm"), "top1"] == result(stored / "admm")["top1"]
    in_process("profile_model.py", "--results", stored)
    assert [row["runs"] for row in rendered("run/results.md")] == ["1"] * len(runs)


def test_only_runs_that_differ_in_nothing_but_their_seed_are_averaged():
    for name, top1, settings in (
        ("a", 90, {"init": "/m/seed-0", "workers": 2}),
        ("b", 94, {"init": "/m/seed-1", "seed": 1}),
        ("c", 10, {"init": "/m/seed-2", "seed": 2, "lr": 0.5}),
        ("d", 20, {"dataset": "/x/photos"}),
        ("e", 30, {"dataset": "/y/photos", "seed": 1}),
        ("f", 40, {"dataset": "/y/photos", "seed": 2}),
    ):
        write_run(f"runs/{name}", {"top1": top1}, **settings)
    Path("runs/e/data.json").write_text('{"train": 10}')
    Path("runs/f/data.json").write_text('{"train": 11}')
    means = mean_table(read_results("runs"))
    assert means["top1"].tolist() == [92, 10, 20, 30, 40]
    assert means["runs"].tolist() == [2, 1, 1, 1, 1]
    assert means["top1_std"][0] == pytest.approx(8**0.5)
    assert means["top1_std"][1:].isna().all()
    assert means["setting"][:2].tolist() == ["lr=0.1", "lr=0.5"]
    in_process("profile_model.py", "--results", "runs")
    assert [row["dataset"] for row in rendered("run/results.md")][1:4] == ["mnist", "x/photos", "y/photos"]


def test_a_missing_figure_an_unfinished_run_and_a_copy_do_not_pass_unsaid():
    write_run("runs/a", {"top1": 90.0, "macs": 10})
    write_run("runs/b", {"top1": None, "macs": 10}, seed=1)
    write_run("runs/c", {}, seed=2)
    Path("runs/c/result.json").unlink()
    shutil.copytree("runs/a", "runs/copy")
    unfinished, copied = in_process("profile_model.py", "--results", "runs")["warnings"]
    assert unfinished.endswith("runs/c")
    assert copied.endswith("runs/copy")
    assert "top-1 (%)" not in rendered("run/results.md")[0]
    assert "holds no finished run" in refused("profile_model.py", "--results", "runs", "runs/c")
    assert "does not exist" in refused("profile_model.py", "--results", "rnus")
    assert "leave out --export" in refused("profile_model.py", "--results", "runs", "--export", "onnx")
    Path("runs/a/result.json").write_text('{"top1": 9')
    assert "cannot read" in refused("profile_model.py", "--results", "runs")


def test_names_stay_text():
    names = ["=1+1", r"[a|b](c) *d* _e_ <b>&amp; `f` ~~g~~ \input{x} $^$ 5% #1 --", "_two\nlines"]
    for number, name in enumerate(names):
        write_run(f"runs/{number}", {"top1": 50.0, "effective_macs": number}, model=name, dataset=None)
    run_here("profile_model.py", "--results", "runs", "--out", "run")
    assert [row["model"] for row in table("run/results.csv")] == ["'=1+1", *names[1:]]
    assert read_results("runs")["model"].tolist() == names
    assert [row["model"] for row in rendered("run/results.md")] == [*names[:2], "_two lines"]
    latex = Path("run/results.tex").read_text()
    assert set(re.findall(r"\\([a-z]+)", latex)) == {"begin", "end", "hline"} | {
        f"text{name}" for name in ("bar", "less", "greater", "backslash", "asciitilde", "asciicircum")
    }
    bare = re.sub(r"\\.", "", latex)
    assert not set(bare) & set("%$#_~^<>|")
    assert "--" not in bare
    assert [line.count("&") for line in bare.splitlines() if "&" in line] == [3] * 4


def test_profiled_models_have_rows_of_their_own(stored):
    quick = ("--seconds", 0.01, "--batches", 1)
    in_process("profile_model.py", stored / "classifier", stored / "channels", *quick, "--out", "timed")
    runs = read_results("timed")
    assert runs["method"].tolist() == ["profile"] * 2
    assert runs["macs"][0] > runs["macs"][1]
    assert mean_table(runs)["runs"].tolist() == [1, 1]


def test_files_of_one_name_are_not_averaged_and_targets_are_in_order():
    for seed, folder in enumerate("ab"):
        write_run(f"scores/{folder}", {"top1": 1}, command="init", pruner=[f"/{folder}/s.py:f"], seed=seed)
        write_run(f"timed/{folder}", {"top1": 1}, models=[f"/{folder}/x/y"], seed=seed)
    assert read_results("scores")["setting"].tolist() == ["pruner=a/s.py:f", "pruner=b/s.py:f"]
    assert read_results("timed")["setting"].tolist() == ["models=a/x/y", "models=b/x/y"]
    for target in (0.95, 0.5, 0.9):
        write_run(f"swept/sparsity={target}", {"top1": 1}, sparsity=target, **{"eval-batch-size": int(100 * target)})
    assert read_results("swept")["setting"].tolist() == ["sparsity=0.5", "sparsity=0.9", "sparsity=0.95"]


def test_a_control_and_a_script_of_ones_own_are_named_as_such():
    write_run("runs/unpruned-sparsity-0", {"top1": 1}, command="init", pruner=["magnitude"])
    write_run("runs/x", {"top1": 1}, command=None)
    Path("runs/x/config.yaml").write_text(Path("runs/x/config.yaml").read_text().replace("prune.py", "mine.py"))
    assert read_results("runs")["method"].tolist() == ["init unpruned", "mine"]


def test_repeats_cannot_resume_with_another_rate():
    in_process(
        "train_cifar.py", *TINY, "--model", "lenet300", "--epochs", 1, "--lr", 0.1, "--repeats", 2, "--out", "run"
    )
    assert "warnings" not in in_process("train_cifar.py", "--resume", "--out", "run")
    shutil.rmtree("run/seed-1")
    assert "the means would mix" in refused("train_cifar.py", "--resume", "--lr", 0.001, "--out", "run")
    assert "warnings" not in in_process("train_cifar.py", "--resume", "--epochs", 2, "--out", "run")
    assert "give the subfolder of one of its runs" in refused("profile_model.py", "run")


def test_each_seed_has_calibration_images_of_its_own(lenet_run):
    flags = ("--init", lenet_run, "--limit-eval", 64, "--calibration-images", 32, "--repeats", 2)
    assert prune("oneshot", *flags)["test_loss_std"] > 0
