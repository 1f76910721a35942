"""Mistakes in a task or a space of one's own. test_docs.py runs the right ones."""

import pytest
import torch
from helpers import SMALL_CLASSIFIER, SMALL_SUPERNET, refused
from torch import nn

from lib import nas
from lib.models import Card, build, predictor_of
from lib.tasks import TASKS, ClassifierTask


class Widths(nas.Space):
    def __init__(self, supernet):
        super().__init__(supernet, {"first": (4, 8), "second": (4, 8)})

    def build(self, genes):
        return self.sliced(widths=list(genes))


def test_a_metric_must_say_which_way_is_better(monkeypatch):
    monkeypatch.setitem(TASKS, "mine", type("Mine", (ClassifierTask,), {"metric": "distance"}))
    assert "distance_error if its lowest is best" in refused("train_cifar.py", *SMALL_CLASSIFIER, "--task", "mine")


def test_a_space_whose_winner_could_not_be_loaded_is_refused(monkeypatch):
    class ByHand(Widths):
        def build(self, genes):
            return predictor_of(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), self.supernet.card)

    monkeypatch.setitem(nas.SPACES, "mine", ByHand)
    flags = ("--space", "mine", "--model", "lenet300", *SMALL_SUPERNET)
    assert "could not be loaded again" in refused("train_supernet.py", *flags)


def test_a_sliced_subnet_trains_its_slice_of_the_supernet_as_it_would_train_alone():
    supernet = build(Card("fastnet", ["a", "b"], 8, [0.5], [0.5], options={"widths": [8, 8]})).train()
    space, images = Widths(supernet), torch.rand(4, 1, 8, 8)
    alone = space.build((4, 8)).train()
    alone(images).square().sum().backward()
    space.run(supernet, images, (4, 8)).square().sum().backward()
    shared, own = (model.net.groups[0].conv1.weight.grad for model in (supernet, alone))
    assert shared[:4].flatten().tolist() == pytest.approx(own.flatten().tolist(), rel=1e-4, abs=1e-7)
    assert own.any()
    assert not shared[4:].any()
