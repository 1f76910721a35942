"""The one loop, against a loop written out by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, assert_identical, last_state, sample_data

from lib.data import BatchSpec, TrainingBatches
from lib.models import ModelSpec, starting_model, to_device
from lib.runs import Run
from lib.training import LoopSpec, Method, OptimizerSpec, Supervised, build_optimizer, train
from lib.utils import UserError


def network(name="lenet5", **options):
    return to_device(starting_model(ModelSpec(name, options), sample_data()), CPU)


def batches():
    return TrainingBatches(sample_data(limit_train=64), BatchSpec(16))


def halving(step):
    return 0.5 ** (step // 3)


def fit(model, objective=None, optimizer=None, out=None, method=None, hooks=None, **spec):
    run = Run("test", out, {}, resume=out is not None)
    optimizer = build_optimizer(model, optimizer or OptimizerSpec(lr=0.05, weight_decay=0))
    hooks = {"evaluate": lambda model: {}, "export": lambda model: None} | (hooks or {})
    objective = objective or Supervised()
    try:
        return train(
            model,
            objective,
            batches(),
            optimizer,
            halving,
            LoopSpec(**{"epochs": 1} | spec),
            run,
            method=method,
            **hooks,
        )
    finally:
        run.close()


def fit_by_hand(model, optimizer, epochs=1, clip=None, leave_out=(), after_step=lambda step: None):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    for step, (images, labels) in enumerate(batch for epoch in range(epochs) for batch in batches().epoch(epoch)):
        optimizer.zero_grad()
        if step not in leave_out:
            F.cross_entropy(model(images), labels).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        scheduler.step()
        after_step(step)


def assert_close(first, second, atol=1e-5):
    floats = ({k: t for k, t in m.state_dict().items() if t.is_floating_point()} for m in (first, second))
    torch.testing.assert_close(*floats, rtol=1e-4, atol=atol)


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 1e-3, 0.8, weight_decay=0.1, nesterov=True)),
        ("adam", lambda p: torch.optim.Adam(p, 1e-3, (0.8, 0.999), weight_decay=0.1)),
        ("adamw", lambda p: torch.optim.AdamW(p, 1e-3, (0.8, 0.999), weight_decay=0.1)),
        ("rmsprop", lambda p: torch.optim.RMSprop(p, 1e-3, momentum=0.8, weight_decay=0.1)),
    ],
)
def test_it_makes_the_updates_of_a_plain_loop(name, peer):
    ours, theirs = network().double(), network().double()
    spec = OptimizerSpec(name, 1e-3, momentum=0.8, nesterov=True, weight_decay=0.1, decay_all=True)
    fit(ours, optimizer=spec, epochs=2, clip_grad=0.5)
    fit_by_hand(theirs, peer(theirs.parameters()), epochs=2, clip=0.5)
    assert_close(ours, theirs)


def test_accumulating_uneven_parts_equals_the_whole_batch():
    assert_close(fit(network(), accumulate=3).model, fit(network()).model)


class Poisoned(Supervised):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def __call__(self, model, batch, step):
        return super().__call__(model, (batch[0] * (torch.nan if step in self.steps else 1), batch[1]), step)


@pytest.mark.parametrize("method", [None, Method()], ids=["in the kernel", "on the host"])
def test_a_non_finite_step_leaves_weights_momentum_and_batchnorm_as_they_were(method):
    theirs, outcome = network(batchnorm=True), fit(network(batchnorm=True), Poisoned({1}), method=method)
    fit_by_hand(theirs, torch.optim.SGD(theirs.parameters(), 0.05, 0.9), leave_out={1})
    assert_close(outcome.model, theirs)
    assert outcome.row["skipped_steps"] == 1
    assert outcome.row["train_loss"] < 10


def test_lasting_divergence_stops_with_advice():
    with pytest.raises(UserError, match=r"diverged.*lower --lr"):
        fit(network("lenet300"), Poisoned(range(2, 100)), epochs=20)


@pytest.mark.parametrize(
    "settings",
    [{"hooks": {"until": lambda rows: len(rows) == 3}}, {"max_steps": 7, "save_minutes": 0}],
    ids=["ended by a hook", "cut inside an epoch"],
)
def test_training_that_ends_in_doubt_keeps_the_last_good_checkpoint(settings):
    with pytest.raises(UserError, match="diverged"):
        fit(network("lenet300"), Poisoned(range(4, 100)), out="run", epochs=9, **settings)
    assert last_state("run")["position"]["step"] == 4


def test_nothing_is_saved_after_an_evaluation_that_is_not_finite():
    losses = iter([1.0, torch.nan, torch.nan])
    with pytest.raises(UserError, match="diverged"):
        fit(
            network("lenet300"),
            out="run",
            epochs=3,
            save_minutes=0,
            hooks={"evaluate": lambda _: {"val_loss": next(losses)}},
        )
    assert last_state("run")["position"]["step"] == 7


def test_one_bad_last_step_is_no_divergence():
    assert fit(network("lenet300"), Poisoned({3}), out="run").row["skipped_steps"] == 1
    assert last_state("run")["position"]["step"] == 4


class InfiniteLoss(Supervised):
    def __call__(self, model, batch, step):
        for loss, metrics in super().__call__(model, batch, step):
            yield loss + (torch.inf if step == 1 else 0), metrics


def test_a_loss_that_is_not_finite_is_skipped_though_its_gradients_are():
    assert_close(fit(network(), InfiniteLoss()).model, fit(network(), Poisoned({1})).model)


def test_the_moving_average_follows_its_recurrence():
    theirs = network(batchnorm=True)
    average = copy.deepcopy(theirs)

    def update(step):
        decay = min(0.25, (step + 1) / (step + 10))
        for mean, live in zip(average.state_dict().values(), theirs.state_dict().values(), strict=True):
            mean.copy_(decay * mean + (1 - decay) * live)

    fit_by_hand(theirs, torch.optim.SGD(theirs.parameters(), 0.05, 0.9), after_step=update)
    assert_close(fit(network(batchnorm=True), ema=0.25).model, average)


@pytest.mark.parametrize(("precision", "loss_scale"), [("bf16", 0), ("fp16", 128.0)])
def test_mixed_precision_stays_near_float32(precision, loss_scale):
    mixed, full = fit(network("lenet300"), precision=precision, loss_scale=loss_scale), fit(network("lenet300"))
    assert_close(mixed.model, full.model, atol=0.01)
    assert not torch.equal(mixed.model.net.fc3.weight, full.model.net.fc3.weight)


def test_the_best_qualifying_epoch_is_the_result():
    metrics, seen, exported = iter([99, 50, 70, 60]), [], []

    def evaluate(model):
        seen.append(copy.deepcopy(model))
        return {"val_top1": next(metrics)}

    hooks = {
        "evaluate": evaluate,
        "export": exported.append,
        "score": lambda r: r["val_top1"] if r["epoch"] > 1 else None,
    }
    outcome = fit(network(), epochs=4, hooks=hooks)
    assert outcome.row["epoch"] == 3
    for model in (outcome.model, exported[-1]):
        assert_identical(model.state_dict(), seen[2].state_dict())


class Counting(Method):
    """Holds the last bias at zero in training, and at the number of its steps in the result."""

    def attach(self, model):
        self.bias, self.steps = model.net.fc2.bias, 0
        self.bias.data.zero_()

    def before_step(self, step, optimizer):
        self.bias.grad.zero_()

    def after_step(self, step, optimizer):
        self.steps += 1

    def finalise(self, model):
        model.net.fc2.bias.data.fill_(self.steps)
        return model

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_method_is_called_finalises_a_copy_and_resumes():
    for max_steps in (3, 8):
        model, method = network(), Counting()
        method.attach(model)
        outcome = fit(model, out="run", method=method, epochs=2, max_steps=max_steps)
        assert outcome.model.net.fc2.bias.tolist() == [max_steps] * 10
        assert not model.net.fc2.bias.any()


def test_smoothing_mixup_and_l1_equal_a_soft_target_loss():
    model, (images, labels), inputs = network(), next(batches().epoch(0)), []
    model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    ((loss, _),) = Supervised(torch.nn.CrossEntropyLoss(label_smoothing=0.1), mixup=2.0, l1=1e-3)(
        model, (images, labels), 5
    )
    direction = images - images.roll(1, 0)
    share = ((inputs[0] - images.roll(1, 0)) * direction).sum() / direction.square().sum()
    assert 0.01 < share < 0.99
    targets = share * F.one_hot(labels, 10) + (1 - share) * F.one_hot(labels.roll(1, 0), 10)
    penalty = sum(getattr(model.net, name).weight.abs().sum() for name in ("conv1", "conv2", "fc1", "fc2"))
    expected = -((0.9 * targets + 0.01) * model(inputs[0]).log_softmax(1)).sum(1).mean() + 1e-3 * penalty
    torch.testing.assert_close(loss, expected)
