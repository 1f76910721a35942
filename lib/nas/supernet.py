"""A supernet's model file: an ordinary one of its largest subnet, whose notes have the space and the data's split."""

from dataclasses import asdict, replace
from pathlib import Path

from ..checkpoint import save_model
from ..data import DataSpec
from ..models import Model, Predictor, Weights, cost_of, fresh_model, mismatches
from ..runs import Result
from ..tasks import PictureTask
from ..training import Outcome
from ..utils import UserError
from .choices import ChoiceSpace
from .parts import PartSpace
from .resnet import ResNetSpace
from .space import Space

# By the name of a space's note in the model file. Any that you add is also a choice of --space.
SPACES: dict[str, type[Space]] = {"resnet_nas": ResNetSpace, "choices": ChoiceSpace, "parts": PartSpace}
SPLIT_FIELDS = (
    "dataset",
    "data_dir",
    "limit_train",
    "limit_eval",
    "val_fraction",
    "test_fraction",
    "split_seed",
    "split_rule",
    "accept_unlabelled",
)


def save_supernet(space: Space, path: Path, data: DataSpec) -> None:
    """Write the model file of a space's supernet, which was trained on this data."""
    name = next(name for name, kind in SPACES.items() if kind is type(space))
    split = {key: getattr(data, key) for key in SPLIT_FIELDS} | asdict(space.supernet.card.view)
    save_model(space.supernet, path, split=split, **{name: space.note()})


def users_space(name: str, supernet: Predictor) -> Space:
    """Return a space that a user has added to SPACES."""
    if SPACES[name] in (ResNetSpace, ChoiceSpace, PartSpace):
        raise UserError(f"there is no --space {name}; give model, or for resnet_nas tiny, cifar, resnet50 or a file")
    space = SPACES[name].from_note(supernet, None)
    subnet = space.build(space.smallest())
    problems = mismatches(fresh_model(subnet.card, supernet.reference).net, subnet.net.state_dict())
    if problems:
        raise UserError(f"the subnets of --space {name} could not be loaded again ({problems}); build them by `sliced`")
    return space


def space_name(weights: Weights) -> str | None:
    """Return the name in SPACES of the space whose supernet has these weights, if they are a supernet's."""
    return next((name for name in SPACES if name in weights.notes), None)


def supernet_result(task: PictureTask, outcome: Outcome, largest: Model, smallest: Model | None) -> Result:
    """Test the largest subnet and the smallest that was trained, and return the keys of result.json."""
    result: Result = {}
    if smallest:
        cost = cost_of(smallest)
        result = task.measure("smallest", smallest) | {"smallest_macs": cost.macs, "smallest_params": cost.params}
    return task.test(replace(outcome, model=largest)) | result
