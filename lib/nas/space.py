"""A search space: named genes, what a network of them costs, and how it gets its weights from a supernet."""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..checkpoint import fingerprint
from ..data import Split
from ..genes import Genes, GeneSpace
from ..layers import recalibrate
from ..models import Cost, Model, Predictor, fresh_model, predictor_of, subnet_slice
from ..profiling import Budget, cost_of
from ..pruning import Examples
from ..runs import Run
from ..tasks import PictureTask
from ..utils import UserError, format_list, is_user_code
from .candidates import Score

Scorer = Callable[[Sequence[Genes]], Sequence[Score]]  # which works on its own rank alone
S = TypeVar("S", bound="Space")


def validation_score(task: PictureTask, model: Model, val: Split, epochs: int = 0) -> Score:
    """Return a model's Score on validation pictures."""
    found = task.evaluate(model, val)
    return Score(found.score, math.inf if math.isnan(found.loss) else found.loss, epochs, is_error=task.is_error)


class Space(GeneSpace):
    """A subclass takes only the supernet, gives this class its `choices`, and has a `build`. All else has a default."""

    scored_together: ClassVar[int] = 1  # candidates, by each rank between two saves
    skips_parameters = True  # whether a subnet may leave some of the supernet's parameters out of a step
    refits_head = False  # whether `extract` does, so that a `sketch` is scored as if its head had been refitted

    def __init__(self, supernet: Any, choices: Mapping[str, Iterable[int]]) -> None:
        GeneSpace.__init__(self, choices)
        self.supernet, self.examples = supernet, Examples([])
        self.cache: Run | None = None  # where it may keep slow work
        self._costs: dict[Genes, Cost] = {}

    def build(self, genes: Genes) -> Model:
        """Return a subnet as a model of its own, whose card rebuilds it. Its BatchNorm statistics may be stale."""
        raise NotImplementedError

    def sliced(self, **options: Any) -> Predictor:
        """Return the supernet's network with other options, and its weights' leading channels and kernel centres."""
        card = dataclasses.replace(self.supernet.card, options=self.supernet.card.options | options)
        # A built-in network is not initialised only to be overwritten. A user's may keep tensors outside its state.
        with torch.device("cpu" if is_user_code(card.name) else "meta"):
            net = fresh_model(card, self.supernet.reference).net
        net.load_state_dict({name: part.clone() for name, part in self._shared(net, detach=True).items()}, assign=True)
        subnet = predictor_of(net, card).to(self.supernet.mean.device)
        subnet.channels_last = self.supernet.channels_last
        return subnet.eval()

    def _shared(self, net: nn.Module, detach: bool) -> dict[str, Tensor]:
        """Return, for each tensor of a subnet's network, the slice of the supernet's tensor of that name."""
        whole, own = self.supernet.net.state_dict(keep_vars=not detach), net.state_dict()
        if lacking := [name for name in own if name not in whole]:
            raise UserError(f"a subnet of {type(self).__name__} has {format_list(lacking)}, which the supernet lacks")
        return {name: subnet_slice(whole[name], tuple(tensor.shape)) for name, tensor in own.items()}

    def cost(self, genes: Genes) -> Cost:
        if genes not in self._costs:
            self._costs[genes] = cost_of(self.build(genes))
        return self._costs[genes]

    def start_cost(self) -> Cost:
        """Return the cost that a budget's percentage is of."""
        return self.cost(self.largest())

    def latency_features(self, genes: Genes) -> Sequence[float]:
        """Return a few numbers of which a subnet's latency is nearly a sum, with positive weights."""
        return [1, *self.cost(genes)]

    # Training the supernet, and keeping it in a file.

    def run(self, model: nn.Module, images: Tensor, genes: Genes) -> Tensor:
        """Return a subnet's outputs in training. `model` is the supernet, which may be wrapped, as by DDP."""
        net = self.build(genes).net.train(self.supernet.training)
        return model(images, run=partial(torch.func.functional_call, net, self._shared(net, detach=False)))

    def on(self: S, supernet: Any) -> S:
        """Return the same space on a copy of its supernet, which then runs as the largest subnet."""
        space = copy.copy(self)
        space.supernet = supernet
        return space

    def note(self) -> Any:
        """Return the plain values that the supernet's model file keeps of the space."""
        return self.to_json()

    @classmethod
    def from_note(cls, supernet: Predictor, note: Any) -> "Space":
        """Return the space of a supernet whose file has this `note`."""
        return cls(supernet)  # type: ignore[call-arg]

    def digest(self) -> str:
        """Return a digest of all the weights that the subnets get."""
        return fingerprint(self.supernet)

    # Searching.

    def defaults(self) -> dict[str, Any]:
        """Return the defaults of a search's flags that suit the space."""
        return {"calibration_images": 1024}

    def defaults_beside(self, chosen: Collection[str]) -> dict[str, Any]:
        """Return the `defaults`, but for those that would go against flags that have been chosen."""
        unwanted = ["children"] * ("population" in chosen) + ["generations"] * ("evaluations" in chosen)
        return {flag: value for flag, value in self.defaults().items() if flag not in unwanted}

    def calibrate(self, task: Any, images: int) -> None:
        """Draw the training images that `extract` needs."""
        self.examples = Examples(task.data.calibration(images))

    def extract(self, genes: Genes) -> Model:
        """Return a subnet that is ready for use. All ranks must call it."""
        subnet = self.build(genes)
        recalibrate(subnet, self.examples.calibration)
        return subnet

    def scorer(self, task: PictureTask, val: Split) -> Scorer:
        """Return the function that scores subnets with the weights that they inherit."""
        return lambda networks: [validation_score(task, self.extract(genes), val) for genes in networks]

    def sketch(self, genes: Genes) -> Model:
        """Return a subnet that is good enough to be ranked. This rank makes it alone."""
        return self.extract(genes)

    def sketching_cost(self, genes: Genes) -> int:
        """Return the work of `sketch`, in passes of one image."""
        return 0

    def preparation_costs(self) -> Counter[str]:
        """Return what to `expect` before its first subnet is cut."""
        return Counter()

    def extraction_costs(self) -> Counter[str]:
        """Return what to `expect` of one call of `extract`."""
        return Counter()

    def release(self) -> None:
        """Free the memory that `sketch` has needed."""

    def fit_to(self, budget: Budget) -> None:
        """Get ready for a search under this budget."""

    def along(self, budget: Budget, start: Genes | None) -> tuple[GeneSpace, list[Genes]]:
        """Return the moves of a search under a budget, and its first candidates. `start` is the user's wish, if any."""
        return self, [] if start is None else [start]

    def spending(self, budget: Budget, genes: Genes) -> Genes:
        """Return a network like this one that spends the budget, if the space has a way."""
        return genes

    def keeps_no_more(self, genes: Genes, other: Genes) -> bool:
        """Return whether a network is known to be a part of the other."""
        return genes == other

    @property
    def levers(self) -> list[str]:
        """The kinds of gene that a search also tries `alone`."""
        return []

    def alone(self, lever: str, budget: Budget) -> Genes | None:
        """Return the network that meets a budget by one of the `levers`, if that can."""
        return None

    def uses_only(self, lever: str, genes: Genes) -> bool:
        """Return whether a network differs from the largest by this lever alone."""
        return False

    def baselines(self, budget: Budget) -> dict[str, Genes]:
        """Return, by name, the simple ways to meet a budget that a search must not end behind."""
        return {lever: genes for lever in self.levers if (genes := self.alone(lever, budget)) is not None}

    def probes(self) -> list[Genes]:
        """Return a few bold networks, whose losses show how divergence turns into lost points."""
        return [self.smallest()]

    def anchors(self) -> list[Genes]:
        """Return the subnets that have been trained on their own."""
        return []
