"""Flags and recipes."""

import argparse
import gzip
import importlib
import json
import re
from pathlib import Path

import pytest
from helpers import ROOT, parser_and_main, refused, run_here
from hypothesis import given, settings
from hypothesis import strategies as st

import train_cifar
from lib.cli import values
from lib.training import LoopSpec, OptimizerSpec
from lib.utils import UserError

CLEAN = "lr: 0.001\nbatch-size: 64\nnesterov: true\nmilestones: [2, 4]\n"
SETTINGS = {"lr": 1e-3, "batch_size": 64, "nesterov": True, "milestones": [2, 4]}


def read(*words):
    return train_cifar.flags().read(list(map(str, words)))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(": ", ":\xa0").encode(),
        f"// a note\n{json.dumps(SETTINGS)}".encode(),
        b"---\n# a note\nlr: 1e-3\nbatch_size: '64'\nnesterov: Yes\nmilestones:\n  - 2\n  - 4",
        json.dumps(SETTINGS, indent="\t").encode("utf-8-sig"),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(content):
    Path("recipe.YAML").write_bytes(content)
    args = read("--config", "recipe.YAML")
    assert {key: getattr(args, key) for key in SETTINGS} == SETTINGS


def test_typed_flags_win_even_at_their_default_and_may_have_underscores():
    Path("recipe.yaml").write_text(CLEAN)
    args = read("--batch_size=128", "--no-nesterov", "--config", "recipe.yaml")
    assert (args.batch_size, args.nesterov, args.lr) == (128, False, 1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "did you mean epochs"),
        ("lr: fast", "lr: 'fast' is not a number"),
        ("lr: 1\nlr: 2", "given twice"),
        ("lr:", "value is missing"),
        ("optimizer: sdg", "not one of sgd"),
        ("epochs: 1\nlr: [1", "line 2"),
        ("", "holds no settings"),
        pytest.param("[" * 500_000, "nested over 32 levels", id="deep"),
        ("lr: &a [*a]", "nested over 32|not valid YAML"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
            "1,000,000 values",
            id="vast",
        ),
        pytest.param("#" * 2_000_000, "over 1 MB", id="long"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_wrong_recipe_is_explained(text, message):
    Path("recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read("--config", "recipe.yaml")


@pytest.mark.parametrize("content", [gzip.compress(CLEAN.encode(), mtime=0), "model: café".encode("latin-1")])
def test_a_recipe_that_is_no_text_is_named_as_such(content):
    Path("recipe.yaml").write_bytes(content)
    with pytest.raises(UserError, match=r"not UTF-8 text.*compressed"):
        read("--config", "recipe.yaml")


KEYS = st.sampled_from(["lr", "epochs", "milestones", "nesterov", "model", "init", "dataset", "device", "space", ""])
PIECES = st.sampled_from(
    [*"[]{}:,-#&*!|>'\"%@ \t\n\0", "1e999", "nan", "~", "0x1", "!!binary", "!!int", "!!set", "é", "9" * 400]
)


@settings(max_examples=300)
@given(st.lists(st.tuples(KEYS, st.lists(PIECES, max_size=5)), max_size=3))
def test_any_recipe_is_read_or_refused_in_words(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text("\n".join(f"{key}: {''.join(pieces)}" for key, pieces in lines), encoding="utf-8")
    try:
        outcome = read("--config", path).settings()
    except UserError as error:
        outcome = str(error)
    assert "fuzzed.yaml" in outcome if isinstance(outcome, str) else json.dumps(outcome, allow_nan=False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--epoch", 3], "did you mean --epochs"),
        (["--val-fraction", 10], "write 0.1 for 10%"),
        (["--lr", "nan"], "above 0"),
        (["--config", "nothing.yaml"], "cannot read nothing.yaml"),
        (["--resume", "--overwrite"], "give one of them"),
    ],
)
def test_a_wrong_flag_is_explained(words, message):
    with pytest.raises(UserError, match=message):
        read(*words)


def test_a_resume_takes_the_saved_settings_and_names_a_change_that_it_cannot_take():
    Path("run").mkdir()
    Path("run/config.yaml").write_text(CLEAN + "epochs: 3\n")
    args = read("--resume", "--out", "run", "--epochs", 5)
    assert (args.batch_size, args.epochs) == (64, 5)
    with pytest.raises(UserError, match=r"--batch-size 32 \(was 64\)"):
        read("--resume", "--out", "run", "--batch-size", 32)


def test_a_path_through_latest_is_pinned_to_the_run_that_it_means_now():
    Path("first").mkdir()
    Path("latest").symlink_to("first")
    assert read("--init", "latest").init == str(Path("first").resolve())


def test_budgets():
    expected = {"4.3M": 4_300_000, "300k": 300_000, "1.1g": 1_100_000_000, "50%": 500, "1e3": 1000}
    assert {text: values.resolve_budget(text, 1001) for text in expected} == expected


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_is_read_by_the_script_that_it_names(recipe):
    name, *subcommand = recipe.read_text().removeprefix("# ").partition(":")[0].split()
    parser, _ = parser_and_main(name, [*subcommand, "--config", recipe.stem])
    assert parser.read(["--config", recipe.stem]).origin.changed - {"config"}


SCRIPTS = [path.name for path in ROOT.glob("*.py") if path.stem != "prune"]
SCRIPTS += [f"prune.py {path.stem}" for path in ROOT.glob("prune_commands/*.py")]


def listed_flags(text):
    return set(re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", text))


@pytest.mark.parametrize("script", sorted(SCRIPTS))
def test_each_script_has_a_short_and_a_whole_help_and_refuses_in_one_line(script):
    short, whole = (run_here(*script.split(), flag).stdout for flag in ("--help", "--help-all"))
    name, *command = script.split()
    module = importlib.import_module(name.removesuffix(".py"))
    actions = (module.load(*command)[0] if command else module.flags())._actions
    shown = [action for action in actions if action.option_strings and action.help != argparse.SUPPRESS]
    assert listed_flags(whole) == {next(name for name in a.option_strings if name.startswith("--")) for a in shown}
    assert {"--out", "--seed", "--help-all"} < listed_flags(short) < listed_flags(whole)
    assert len(listed_flags(short)) <= 48
    assert "(default: auto)" in " ".join(short.split())
    assert "None" not in whole
    assert refused(*script.split(), "--see", 1) == f"{script}: error: unknown argument --see; did you mean --seed?"


def test_flags_that_a_copy_adds_are_shown_and_read_from_recipes_and_change_nothing_else():
    parser = train_cifar.flags()
    parser.add_argument("--eps", type=float, default=0.5)
    either = parser.add_argument_group("mine").add_mutually_exclusive_group()
    either.add_argument("--first-step", type=int, choices=(1, 7))
    Path("recipe.yaml").write_text("first-step: 7")
    args = parser.read(["--config", "recipe.yaml"])
    assert (args.eps, args.first_step) == (0.5, 7)
    assert (args.fill(OptimizerSpec).eps, args.fill(LoopSpec).first_step) == (1e-8, 0)
    assert {"--eps", "--first-step"} <= listed_flags(parser.format_help())
    with pytest.raises(UserError, match="'2' is not one of 1, 7"):
        parser.read(["--first-step", "2"])
