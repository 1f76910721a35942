"""Does a supernet rank architectures as training them alone does? python benchmarks/rank_fidelity.py FOLDER

Random architectures of the `tiny` space are each trained twice, on the supernet's own Fashion-MNIST training images.
Their test accuracy is ranked against inherited fitness, against MACs, and against the other seed's, which is the
ceiling. FOLDER keeps what is finished, so that the benchmark can be stopped and started again.
"""

import argparse
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import DATA_DIR, run_script
from scipy.stats import kendalltau

from lib import distributed, nas
from lib.data import BatchSpec, Data, DataSpec, TrainingBatches, load_data
from lib.evaluation import evaluate
from lib.files import write_json
from lib.log import silence
from lib.loop import LoopSpec, train
from lib.models import ModelSpec, place, starting_model
from lib.models.architecture import Arch
from lib.objectives import Classification
from lib.optim import OptimizerSpec, build_optimizer
from lib.schedulers import ScheduleSpec, build_schedule


def trained_alone(arch: Arch, data: Data, epochs: int, seed: int) -> float:
    """With train_supernet.py's own optimiser, schedule and augmentation."""
    spec = ModelSpec("resnet_nas", nas.SPACES["tiny"].options(arch), seed=seed)
    model, batches = (
        place(starting_model(spec, data), data.train.device),
        TrainingBatches(data, BatchSpec(seed=seed, shift=0)),
    )
    optimizer = build_optimizer(model, OptimizerSpec(lr=0.2, nesterov=True, weight_decay=5e-4))
    schedule = build_schedule(ScheduleSpec(epochs, warmup_epochs=0.5), len(batches))
    loop = LoopSpec(seed, clip_grad=2.0, epochs=epochs)
    with silence():
        outcome = train(
            model,
            Classification(),
            batches,
            optimizer,
            schedule,
            loop,
            None,
            evaluate=lambda _: {},
            export=lambda _: None,
        )
    return evaluate(outcome.model, data.test).top1


def taus(columns: np.ndarray) -> list[float]:
    """Each predictor against one training at a time, as the ceiling is."""
    first, second, *predictors = columns
    inherited, macs = ((kendalltau(p, first).statistic + kendalltau(p, second).statistic) / 2 for p in predictors)
    return [inherited, macs, kendalltau(first, second).statistic, inherited - macs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--architectures", type=int, default=32)
    parser.add_argument("--images", type=int, default=12_000)
    parser.add_argument("--epochs", type=int, default=5, help="of each architecture")
    parser.add_argument("--supernet-epochs", type=int, default=10)
    args, more = parser.parse_known_args()  # the others are train_supernet.py's

    folder = args.folder / "".join([f"supernet-{args.images}-{args.supernet_epochs}", *more])
    flags = ("--dataset", "fashion-mnist", "--limit-train", args.images, "--epochs", args.supernet_epochs)
    run_script("train_supernet.py", *flags, *more, keep=folder)
    device, (supernet, space, split) = distributed.start(), nas.load_supernet(folder)
    data, rng = load_data(replace(DataSpec(**split), data_dir=DATA_DIR), device), random.Random(0)
    archs = list(dict.fromkeys(space.sample(rng) for _ in range(2 * args.architectures)))[: args.architectures]

    record = args.folder / f"alone-{args.images}-{args.epochs}.json"
    alone = json.loads(record.read_text()) if record.exists() else []
    for arch in archs[len(alone) :]:
        alone.append([trained_alone(arch, data, args.epochs, seed) for seed in (0, 1)])
        write_json(record, alone)
        print(f"{len(alone)}/{len(archs)}: {alone[-1]}", flush=True)

    assert data.val is not None
    inherited = nas.InheritedFitness(place(supernet, device), data.calibration(1024), data.val)(archs)
    macs = [nas.cost_formula(supernet)(arch).macs for arch in archs]
    columns = np.array([*zip(*alone[: len(archs)], strict=True), inherited, macs])
    draws = np.random.default_rng(0).integers(len(archs), size=(2000, len(archs)))
    lows, highs = np.nanpercentile([taus(columns[:, draw]) for draw in draws], [2.5, 97.5], axis=0)
    print(f"trained alone: {columns[:2].min():.2f} to {columns[:2].max():.2f}%")
    names = ("inherited fitness", "MACs", "the other seed", "inherited less MACs")
    for name, tau, low, high in zip(names, taus(columns), lows, highs, strict=True):
        print(f"{name}: tau {tau:.2f}, 95% interval {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
