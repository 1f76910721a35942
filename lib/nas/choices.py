"""The space of a network's Choice modules: a gene is the number of the option that runs."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial

import torch
from torch import Tensor, nn

from ..genes import Genes
from ..layers import apply_edits, evaluating, is_inside, open_choices, qualified
from ..models import Cost, Predictor
from ..profiling import Budget, MacCounter
from ..utils import JsonObject, UserError, first_line, is_hardware_error, tensors_in
from .space import Space

Option = tuple[int, int] | None  # a gene and its value; None is what lies outside all Choices


def _select(model: nn.Module, genes: Sequence[int]) -> None:
    for choice, gene in zip(open_choices(model).values(), genes, strict=True):
        choice.chosen = gene


class ChoiceSpace(Space):
    """Choices may lie inside options of other Choices, and options may share weights."""

    def __init__(self, supernet: Predictor) -> None:
        choices = open_choices(supernet.net)
        super().__init__(supernet, {name: range(len(choice.options)) for name, choice in choices.items()})
        self._paths = {
            (gene, value): qualified(name, f"options.{value}")
            for gene, name in enumerate(self.names)
            for value in self.choices[gene]
        }
        self._parent_options = [self._option_of(name) for name in self.names]
        self._macs: dict[Option, int] = {}  # of each option, without the Choices inside it
        self._measure(copy.deepcopy(supernet))
        self._parameters: dict[Option, dict[int, int]] = {option: {} for option in (None, *self._paths)}
        for name, parameter in supernet.net.named_parameters(remove_duplicate=False):
            self._parameters[self._option_of(name)][id(parameter)] = parameter.numel()
        self._cost = cache(self._uncached_cost)
        cheapest, self._most_expensive = [0] * len(self.names), [0] * len(self.names)
        for gene in reversed(range(len(self.names))):  # the inner Choices are in order before the outer need them
            self.choices[gene] = tuple(sorted(self.choices[gene], key=partial(self._cost_with, cheapest, gene)))
            cheapest[gene] = self.choices[gene][0]
            self._most_expensive[gene] = max(
                self.choices[gene], key=partial(self._cost_with, self._most_expensive, gene)
            )
        self._nearest_to_budget: Genes | None = None

    def _option_of(self, name: str) -> Option:
        """The innermost option that holds a module or a tensor."""
        return next((option for option, path in reversed(self._paths.items()) if is_inside(name, path)), None)

    def _genes_that_run(self, option: Option, genes: list[int]) -> list[int]:
        """The genes, changed so that this option runs."""
        while option is not None:
            genes[option[0]], option = option[1], self._parent_options[option[0]]
        return genes

    def _cost_with(self, others: Sequence[int], gene: int, value: int) -> Cost:
        return self._cost(tuple(self._genes_that_run((gene, value), list(others))))

    def _measure(self, model: Predictor) -> None:
        """A pass measures an option of each Choice, so their number hardly grows with the network's depth."""
        shapes: dict[int, list[torch.Size]] = {}  # of each Choice's outputs
        for wanted in self._paths:
            if wanted not in self._macs:
                genes = [next((v for v in vs if (g, v) not in self._macs), 0) for g, vs in enumerate(self.choices)]
                self._macs |= self._one_pass(model, self._genes_that_run(wanted, genes), shapes)
                if wanted not in self._macs:
                    raise UserError(f"the Choice {self.names[wanted[0]]} never runs; remove it, or call it in forward")

    def _one_pass(self, model: Predictor, genes: list[int], shapes: dict[int, list[torch.Size]]) -> dict[Option, int]:
        macs: dict[Option, int] = {}
        running: list[Option] = [None]
        found: dict[int, list[torch.Size]] = {}

        def add_macs_to_option() -> None:
            macs[running[-1]] = macs.get(running[-1], 0) + counter.macs - sum(macs.values())

        def enter(gene: int, *_: object) -> None:
            add_macs_to_option()
            running.append((gene, genes[gene]))

        def leave(gene: int, _: nn.Module, __: object, output: object) -> None:
            add_macs_to_option()
            running.pop()
            output_shapes = found.setdefault(gene, [tensor.shape for tensor in tensors_in(output)])
            if shapes.setdefault(gene, output_shapes) != output_shapes:
                sizes = " and ".join(
                    str([tuple(shape[1:]) for shape in side]) for side in (shapes[gene], output_shapes)
                )
                raise UserError(f"the options of the Choice {self.names[gene]} must give one shape, not {sizes}")

        _select(model, genes)
        with ExitStack() as hooks, evaluating(model), MacCounter(model).counting() as counter:
            for gene, choice in enumerate(open_choices(model).values()):
                hooks.enter_context(choice.register_forward_pre_hook(partial(enter, gene)))
                hooks.enter_context(choice.register_forward_hook(partial(leave, gene)))
            try:
                model(model.example())
            except RuntimeError as error:
                if is_hardware_error(error):
                    raise
                place = self._paths[running[-1]] if running[-1] else model.card.name
                raise UserError(f"{place} fails on an image ({first_line(error)}); every option must run") from None
            add_macs_to_option()
        return macs

    def _active_options(self, genes: Sequence[int]) -> list[Option]:
        running: list[Option] = [None]
        for gene, value in enumerate(genes):
            running += [(gene, value)] if self._parent_options[gene] in running else []
        return running

    def _uncached_cost(self, arch: Genes) -> Cost:
        running = self._active_options(arch)
        sizes = {key: size for option in running for key, size in self._parameters[option].items()}
        return Cost(sum(self._macs[option] for option in running), sum(sizes.values()))

    def canonical(self, genes: Sequence[int]) -> Genes:
        running = self._active_options(genes)
        return tuple(value if (gene, value) in running else 0 for gene, value in enumerate(genes))

    def largest(self) -> Genes:
        return self.canonical(self._most_expensive)

    def smallest(self) -> Genes:
        return self._nearest_to_budget or super().smallest()

    def _cheapest_by(self, macs: float, params: float) -> Genes:
        """The architecture of the least sum of MACs and parameters with these weights."""
        genes = [values[0] for values in self.choices]
        for gene in reversed(range(len(genes))):
            costs = {value: self._cost_with(genes, gene, value) for value in self.choices[gene]}
            genes[gene] = min(costs, key=lambda value: macs * costs[value].macs + params * costs[value].params)
        return self.canonical(genes)

    def prepare_for_budget(self, budget: Budget) -> None:
        """Let `smallest` be the architecture that comes nearest to the budget: the option with the fewest MACs may
        have the most parameters."""
        if budget.params:
            shares = [tenths / 10 for tenths in range(11)] if budget.macs else [0.0]
            archs = (self._cheapest_by(share / (budget.macs or 1), (1 - share) / budget.params) for share in shares)
            self._nearest_to_budget = min(archs, key=lambda arch: budget.excess(self._cost(arch)))

    def run(self, model: nn.Module, images: Tensor, genes: Genes) -> Tensor:
        _select(model, genes)
        return model(images)

    def cost(self, genes: Genes) -> Cost:
        return self._cost(genes)

    def latency_features(self, genes: Genes) -> list[float]:
        return [1, *self._cost(genes), sum(len(self._parameters[option]) for option in self._active_options(genes))]

    def _select_and_record(self, model: Predictor, genes: Genes) -> None:
        """Make a subnet the one that runs, also after the model is saved and loaded."""
        _select(model, genes)
        model.record(choices={self.names[option[0]]: option[1] for option in self._active_options(genes) if option})

    def with_supernet(self, supernet: Predictor) -> "ChoiceSpace":
        self._select_and_record(supernet, self.largest())
        return super().with_supernet(supernet)

    def build(self, genes: Genes) -> Predictor:
        subnet = copy.deepcopy(self.supernet)
        self._select_and_record(subnet, genes)
        subnet.record(settled_choices=True)
        apply_edits(subnet.net, subnet.card.edits)
        return subnet.eval()

    def to_json(self) -> JsonObject:
        return {"kind": "choices"} | super().to_json()
