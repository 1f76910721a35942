"""The bound of --max-drop and its verdict, as pure functions."""

import pytest
import torch

from lib.fastest.answers import Reference
from lib.fastest.bound import CASCADE_TRIES, Bound
from lib.fastest.cascades import lowest_threshold
from lib.shipping.verdict import describe_verdict, pictures_to_confirm, verdict_of

POPULATION, CLASSES = 40_000, 10


def reference_of(logits, labels):
    return Reference(logits, labels, torch.ones(len(labels), dtype=torch.bool))


@pytest.fixture(scope="module")
def networks():
    """The labels, the start's logits, and those of a ladder of other networks, whose true drops lie around 1."""
    draws = torch.Generator().manual_seed(0)
    labels = torch.randint(CLASSES, (POPULATION,), generator=draws)
    shared, start_noise, noise = (torch.randn(POPULATION, CLASSES, generator=draws) for _ in range(3))

    def logits(skill, own_noise):
        return 3 * (skill * torch.eye(CLASSES)[labels] + 0.9 * shared + 0.44 * own_noise)

    return labels, logits(3, start_noise), [logits(3.15 - step / 15, noise) for step in range(10)]


@pytest.mark.parametrize("count", [300, 1500])
def test_the_chosen_network_is_truly_over_the_bound_in_at_most_one_search_of_ten(networks, count):
    (labels, start, ladder), bound, draws = networks, Bound(1.0, 0.9), torch.Generator().manual_seed(count)
    true_drops = [100 * ((start.argmax(1) == labels).float() - (x.argmax(1) == labels).float()).mean() for x in ladder]
    assert true_drops[0] < 0 < 4 < true_drops[-1]
    chosen = []
    for _ in range(60):
        rows = torch.randperm(POPULATION, generator=draws)[:count]
        reference = reference_of(start[rows], labels[rows])
        holds = [bound.holds(reference.drops(reference.answers_of(x[rows]), False)) for x in ladder]
        chosen.append(max((drop for drop, passes in zip(true_drops, holds, strict=True) if passes), default=-9))
    assert sum(drop > 1 for drop in chosen) <= 6
    assert sum(drop > -9 for drop in chosen) >= (45 if count == 1500 else 15)  # and it is not met by refusing all


def test_a_rare_class_is_not_given_up_for_speed():
    """1% of the parts are defects, and the file misses four of the twenty."""
    labels = (torch.arange(2000) < 20).long()
    start = 6 * torch.eye(2)[labels]
    worse = torch.cat([start[:4].flip(1), start[4:]])
    reference = reference_of(start, labels)
    for is_variant in (False, True):
        drops = reference.drops(reference.answers_of(worse), is_variant)
        assert [drop.points for drop in drops.measured] == pytest.approx([0.2, 10])
        assert not Bound(1.0, 0.9).holds(drops)
    assert Bound(1.0, 0.9).holds(reference.drops(reference.answers_of(1.01 * start), is_variant=True))


def test_few_pictures_on_which_nothing_changed_prove_little(networks):
    labels, start, _ = networks
    for count, holds in ((80, False), (2000, True)):
        reference = reference_of(start[:count], labels[:count])
        assert Bound(1.0, 0.9).holds(reference.drops(reference.answers_of(start[:count]), False)) == holds


def test_a_cascades_threshold_holds_the_bound_on_other_pictures(networks):
    (labels, start, ladder), seen = networks, slice(3000)
    reference, everyone = reference_of(start[seen], labels[seen]), reference_of(start, labels)
    first, second = (reference.answers_of(x[seen]) for x in (ladder[-1], start))
    found = lowest_threshold(reference, first, second, False, Bound(1.0, 0.9, CASCADE_TRIES))
    assert 0.05 < found.deferred < 0.5
    answers = everyone.answers_of(ladder[-1]).deferring_to(everyone.answers_of(start), found.value)
    assert 0 < everyone.drops(answers, False).measured[0].points < 1


def test_a_cascades_deferred_share_is_that_of_the_pictures_that_no_head_has_learnt_from(networks):
    labels, start, ladder = (x[:6000] for x in (networks[0], networks[1], networks[2][-1]))
    is_unseen = torch.arange(6000) < 3000
    reference = Reference(start, labels, is_unseen)
    memorising = torch.where(is_unseen[:, None], ladder, 20 * torch.eye(CLASSES)[labels])
    first = reference.answers_of(memorising)
    found = lowest_threshold(reference, first, reference.answers_of(start), False, Bound(1.0, 0.9))
    top_two = ladder[:3000].softmax(1).topk(2).values
    assert found.deferred == pytest.approx(
        float((top_two[:, 0] - top_two[:, 1] < found.value).float().mean()), abs=1e-3
    )
    assert found.deferred > 0.05


def result_with(drop, low, high, **more):
    result = {"drop": drop, "drop_low": low, "drop_high": high, "max_drop": 1, "test_images": 100, "speedup": 3} | more
    return result | {"verdict": verdict_of(result)}


@pytest.mark.parametrize(
    ("result", "verdict", "words"),
    [
        (result_with(0.2, -0.3, 0.8), "held", "confirms"),
        (result_with(2.99, -2, 8), "unconfirmed", "cannot confirm"),
        (result_with(3, 1.2, 5), "missed", "has missed"),
        (
            result_with(0.4, 0, 0.9, drop_over_classes=10, drop_over_classes_low=3, drop_over_classes_high=20),
            "missed",
            "classes",
        ),
    ],
)
def test_the_verdict_follows_the_intervals(result, verdict, words):
    assert result["verdict"] == verdict
    assert words in describe_verdict(result)


def test_the_pictures_that_would_confirm_follow_the_distance_to_the_bound():
    assert pictures_to_confirm(result_with(0, -2, 2), "drop") == 400
    assert pictures_to_confirm(result_with(0.9, -1.1, 2.9), "drop") == 40_000
    assert pictures_to_confirm(result_with(0.3, -1.7, 2.3), "drop") == 820  # 100 * (2 / 0.7) ** 2 is 816.3
    assert pictures_to_confirm(result_with(1.5, -1, 4), "drop") is None
