"""Searching tables, and the three algorithms."""

import itertools
import json
import random
import statistics
from pathlib import Path

import pytest
from helpers import evolved, refused, result, run_here, run_script, table
from hypothesis import given
from hypothesis import strategies as st

from lib import nas
from lib.nas.table import key_of
from lib.profiling import Budget
from lib.utils import UserError


def write_table(digits="137", genes=5, keep=1.0, accuracy="mean_acc"):
    """Each gene's choice adds its own amount to the accuracy, and its digit to the cost."""
    rng = random.Random(0)
    gains = [{digit: rng.random() for digit in digits} for _ in range(genes)]
    entries = {
        "".join(key): {
            accuracy: 80 + sum(gain[digit] for gain, digit in zip(gains, key, strict=True)),
            "flops": 1000 * sum(map(int, key)) + 1,
            "params": 10 * int(key[0]) + 1,
        }
        for key in itertools.product(digits, repeat=genes)
        if rng.random() < keep
    }
    Path("table.json").write_bytes(json.dumps(entries, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    return entries


def search(found, **spec):
    asked = []

    def look_up(keys):
        asked.extend(map(key_of, keys))
        return found.scores(keys)

    evolved(found, look_up, Budget(), nas.GeneticSpec(**spec))
    return asked


@given(st.sampled_from(["ga", "evolution", "random"]), st.sampled_from([0.15, 1.0]), st.integers(0, 99))
def test_every_algorithm_exhausts_a_table_even_one_with_holes(algorithm, keep, seed):
    entries = write_table("059", 3, keep)
    found = nas.load_table("table.json").within(Budget(macs=19_001))
    asked = search(found, algorithm=algorithm, population=2, children=3, evaluations=99, seed=seed)
    assert sorted(asked) == [key for key, entry in entries.items() if entry["flops"] <= 19_001]


def test_regularised_evolution_mutates_one_gene_of_a_living_parent():
    write_table("0123", 6)
    asked = search(nas.load_table("table.json"), algorithm="evolution", population=8, children=1, evaluations=40)
    for index in range(8, 40):
        assert 1 in [sum(a != b for a, b in zip(asked[index], key, strict=True)) for key in asked[index - 8 : index]]


def test_the_surrogate_saves_evaluations():
    write_table("0123", 6)
    found = nas.load_table("table.json")

    def regret(**spec):
        searches = (search(found, population=10, children=2, evaluations=40, seed=seed, **spec) for seed in range(10))
        tops = [max(found.entries[tuple(map(int, key))].accuracy for key in keys) for keys in searches]
        return max(entry.accuracy for entry in found.entries.values()) - statistics.mean(tops)

    assert 2 * regret() < regret(surrogate=False) < regret(algorithm="random")


def test_the_script_reports_the_regret_of_its_look_ups_on_any_number_of_processes():
    entries = write_table(accuracy="mean")
    flags = ("--table", "table.json", "--evaluations", 13, "--repeats", 3, "--max-macs", "17001")
    run_here("search_ga.py", *flags, "--out", "one")
    run_script("search_ga.py", *flags, "--out", "two", processes=2)
    best, rows = max(e["mean"] for e in entries.values() if e["flops"] <= 17_001), table("one/candidates.csv")
    searches = [{row["arch"] for row in rows if row["seed"] == seed} for seed in "012"]
    assert [len(keys) for keys in searches] == [13] * 3
    assert all(entries[row["arch"]]["flops"] <= 17_001 for row in rows)
    regrets = [best - max(entries[key]["mean"] for key in keys) for keys in searches]
    assert result("one")["mean_regret"] == pytest.approx(statistics.mean(regrets))
    assert result("one") == result("two")
    assert "smallest possible is 5001" in refused("search_ga.py", "--table", "table.json", "--max-macs", 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"01": {"flops": 1, "params": 1}}', "01.mean_acc is missing"),
        ('{"0": {"flops": 1, "params": 1, "mean": 1}, "01": {}}', "'01' must be a string of 1 digits"),
        ("[]", "must map strings of digits"),
        ('{"0": ', "not valid JSON"),
    ],
)
def test_a_wrong_table_is_explained(text, message):
    Path("table.json").write_text(text)
    with pytest.raises(UserError, match=message):
        nas.load_table("table.json")


def test_nas_bench_macro_has_its_published_best(real_data):
    found = nas.load_table(real_data("nas_bench/nas-bench-macro_cifar10.json"))
    assert (len(found.keys), round(found.entries[2, 2, 2, 1, 2, 2, 2, 0].accuracy, 2)) == (3**8, 93.13)
