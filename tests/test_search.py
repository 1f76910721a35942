"""search_ga.py on a trained supernet."""

import json
import shutil
from pathlib import Path

import pytest
import shortcuts
import torch
from helpers import last_state, logged, open_supernet, refused, result, run_here, run_script, running_until, table

from lib.checkpoint import load_model
from lib.classification import evaluate

SEARCH = ("--population", 6, "--generations", 3, "--calibration-images", 128, "--max-macs", "50%")


@pytest.fixture(scope="module")
def search_run(supernet_run):
    shortcuts.drawn.clear()
    run_here("search_ga.py", *SEARCH, "--max-params", "40k", cwd=supernet_run.parent)  # it finds the latest supernet
    return (supernet_run.parent / "runs/search_ga/latest").resolve()


def test_the_winner_is_the_best_candidate_within_the_budgets(search_run, supernet_run):
    metrics, rows = result(search_run), table(search_run / "candidates.csv")
    assert len({row["arch"] for row in rows}) == len(rows) == 24
    assert all(int(row["macs"]) <= result(supernet_run)["macs"] / 2 and int(row["params"]) <= 40_000 for row in rows)
    best = max(rows, key=lambda row: (float(row["val_top1"]), -int(row["macs"])))
    assert metrics["arch"] == json.loads(best["arch"]) == json.loads((search_run / "arch.json").read_text())
    assert (metrics["macs"], metrics["params"], best["pareto"]) == (int(best["macs"]), int(best["params"]), "1")
    assert (search_run / "pareto.png").read_bytes().startswith(b"\x89PNG")


def test_the_winner_stands_alone_and_was_scored_on_the_supernets_validation_split(search_run, supernet_run):
    model, metrics = load_model(search_run / "model.pt"), result(search_run)
    data = open_supernet(supernet_run)[1].data
    assert sum(p.numel() for p in model.parameters()) == metrics["params"]
    assert (evaluate(model, data.test).top1, evaluate(model, data.val).top1) == (metrics["top1"], metrics["val_top1"])


def test_two_processes_score_alike_and_find_the_same_winner(search_run, supernet_run):
    run_script("search_ga.py", *SEARCH, "--max-params", "40k", "--supernet", supernet_run, "--out", "two", processes=2)
    assert table("two/candidates.csv") == table(search_run / "candidates.csv")
    assert result("two")["arch"] == result(search_run)["arch"]


def test_a_killed_search_resumes_to_the_same_end_and_scores_nothing_twice(search_run, supernet_run):
    flags = (*SEARCH, "--max-params", "40k", "--supernet", supernet_run, "--out", "run")
    with running_until(logged("run", "generation 0"), "search_ga.py", *flags):
        pass
    state = last_state("run")
    assert 6 <= len(state["scores"]) < 24
    # A mark that scoring again would wipe out.
    state["scores"] = [[arch, score + 1e-9, *rest] for arch, score, *rest in state["scores"]]
    marks = {score for _, score, *_ in state["scores"]}
    shutil.copytree("run", "marked")
    torch.save(state, "marked/last.pt")

    run_here("search_ga.py", *flags, "--resume")
    assert table("run/candidates.csv") == table(search_run / "candidates.csv")
    run_here("search_ga.py", "--resume", "--out", "marked")
    assert sum(float(row["val_top1"]) in marks for row in table("marked/candidates.csv")) == len(state["scores"])


def test_an_impossible_budget_is_refused_with_the_least_cost(supernet_run):
    line = refused("search_ga.py", "--supernet", supernet_run / "model.pt", "--max-macs", "1k")
    assert f"smallest possible is {result(supernet_run)['smallest_macs']} " in line
    assert not Path("runs").exists()


def test_mistakes_about_the_supernet_are_explained(search_run, supernet_run):
    assert "run train_supernet.py first" in refused("search_ga.py")
    assert "is not a supernet" in refused("search_ga.py", "--supernet", search_run)
    assert "--val-fraction 0.1" in refused("search_ga.py", "--supernet", supernet_run, "--val-fraction", 0.3)


def test_the_winner_trains_on_and_from_scratch(search_run):
    small = ("--limit-train", 256, "--limit-eval", 200, "--epochs", 1, "--lr", 1e-4)
    run_here("train_cifar.py", *small, "--init", search_run / "model.pt", "--out", "on")
    run_here("train_cifar.py", *small, "--arch", search_run / "arch.json", "--out", "scratch")
    assert result("on")["macs"] == result("scratch")["macs"] == result(search_run)["macs"]
    assert result("on")["top1"] > result("scratch")["top1"] + 10
