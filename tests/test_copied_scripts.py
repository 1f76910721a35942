"""What a copy of a search script says is what runs. The edits are the examples of docs/extending.md."""

import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, SMALL_SUPERNET, block_with, refused, result, run_here, table

SHORT = ("--population", 3, "--generations", 1, "--children", 3, "--calibration-images", 64, "--max-macs", "50%")
SHORT += ("--limit-train", 128, "--limit-eval", 64, "--latency-runtime", "pytorch")


def copy_with(script, example, line, new_line=""):
    """The example's function gets a mark that shows whether it was called."""
    assert len(example.splitlines()) < 15
    header, body = example.split(":\n", 1)
    marked = f"{header}:\n    open('called', 'w').close()\n{body}"
    text = (ROOT / script).read_text()
    assert line in text
    text = text.replace(line, new_line or line).replace(
        '\nif __name__ == "__main__"', f'\n{marked}\n\nif __name__ == "__main__"'
    )
    Path("mine.py").write_text(text)
    return Path("mine.py").absolute()


@pytest.fixture(params=["--supernet", "--init"])
def start(request, supernet_run, lenet_run):
    return request.param, supernet_run if request.param == "--supernet" else lenet_run


def test_a_copys_mutation_is_called(start):
    script = copy_with("search_ga.py", block_with("docs/extending.md", "def mutate"), "def mutate")
    run_here(script, *start, *SHORT, "--crossover", 0, "--out", "run")
    assert Path("called").exists()
    assert result("run")["macs"] <= result("run")["start_macs"] / 2


def test_a_copys_mutation_is_also_that_of_the_searches_that_it_hands_over(lenet_run):
    script = copy_with("search_ga.py", block_with("docs/extending.md", "def mutate"), "def mutate")
    flags = ("--init", lenet_run, *SHORT[6:8], *SHORT[10:], "--max-drop", 9, "--remove", "channels")
    done = run_here(script, *flags, "--evaluations", 12, "--crossover", 0, "--latency-samples", 2)
    assert "search_commands/fastest.py runs this search" in done.stdout
    assert Path("called").exists()
    assert Path("runs/mine/latest/files.csv").exists()


def test_a_copys_fitness_chooses_the_winner_and_is_recorded_under_its_name(start):
    function, line = block_with("docs/extending.md", "ModelFitness").split("\n\n\n")
    hint = "# For a fitness of your own, add: fitness = nas.ModelFitness(your_function_of_a_model, fitness)"
    assert hint in (ROOT / "search_ga.py").read_text()
    scoreboard = "    scoreboard = nas.Scoreboard("
    script = copy_with("search_ga.py", function, scoreboard, f"    {line.strip().splitlines()[-1]}\n{scoreboard}")
    done = run_here(script, *start, *SHORT, "--out", "run")
    found, rows = result("run"), table("run/candidates.csv")
    assert "val_top1" not in rows[0]
    assert found["confidence"] >= max(float(row["confidence"]) for row in rows) > 0.1
    assert found["confidence"] <= 1
    assert start[0] == "--init" or f"searching the supernet {start[1]}" in done.stdout


@pytest.mark.parametrize("is_trained_network", [False, True])
def test_a_copys_sampler_is_called(is_trained_network, lenet_run):
    script = copy_with("train_supernet.py", block_with("docs/extending.md", "def sandwich"), "def sandwich")
    flags = ("--init", lenet_run, "--space", "model", "--train-macs", "50%", "30%") if is_trained_network else ()
    run_here(script, *SMALL_SUPERNET, "--limit-train", 128, "--epochs", 1, "--strategy", "sandwich", *flags)
    assert Path("called").exists()


@pytest.mark.parametrize(
    "name", ["search_commands/table.py", "search_commands/transfer.py", "supernet_commands/parts.py"]
)
def test_a_script_that_is_handed_over_to_also_runs_alone_as_a_copy(name, supernet_run, lenet_run):
    Path("mine.py").write_text((ROOT / name).read_text())
    Path("table.json").write_text(
        '{"0": {"flops": 1, "params": 1, "mean": 3}, "1": {"flops": 2, "params": 1, "mean": 4}}'
    )
    flags = {
        "table": ("--table", "table.json"),
        "transfer": ("--supernet", supernet_run, *SHORT, "--epochs", 1, "--generations", 0),
        "parts": ("--init", lenet_run, *SMALL_SUPERNET, "--epochs", 0),
    }[Path(name).stem]
    run_here(Path("mine.py").absolute(), *flags, "--out", "run")
    assert result("run")["script"] == "mine.py"
    refusal = "leave out --max-drop" if Path(name).stem == "transfer" else "unknown argument --max-drop"
    assert refusal in refused(Path("mine.py").absolute(), *flags, "--max-drop", 1)


@pytest.mark.parametrize("name", ["budget", "parts", "tuned"])
def test_a_search_that_release_0_3_stopped_midway_ends_as_it_would_have(name):
    zipfile.ZipFile(ROOT / "tests/stored/unfinished-searches.zip").extractall()
    done = run_here("search_ga.py", "--resume", "--out", name)
    assert "resuming with 0 scores" not in done.stdout
    first_generations = [row["arch"] for row in table(f"{name}-candidates.csv")]
    assert [row["arch"] for row in table(f"{name}/candidates.csv")][: len(first_generations)] == first_generations
    assert result(name)["candidates"] > len(first_generations)
