"""A place in a network where one of several modules runs."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..utils import UserError


class Choice(nn.Module):
    """Runs one of its options, which all give outputs of one shape. A network that contains some is a supernet.

    `Choice(nn.Identity(), Block(3), Block(5))`, or a list of them. Until a search says otherwise, the last one runs.
    """

    def __init__(self, *options: nn.Module | Iterable[nn.Module]) -> None:
        super().__init__()
        listed: list[Any] = []
        for entry in options:
            listed += entry if isinstance(entry, nn.ModuleList) or not isinstance(entry, nn.Module) else [entry]
        if not listed:
            raise UserError("a Choice needs at least one option")
        self.options = nn.ModuleDict({str(number): option for number, option in enumerate(listed)})
        self.chosen = len(listed) - 1

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self.options[str(self.chosen)](*args, **kwargs)

    def settle(self) -> None:
        """Delete the options that do not run. The chosen one keeps its number, and so its weights keep their names."""
        for number in [*self.options]:
            if number != str(self.chosen):
                del self.options[number]


def open_choices(net: nn.Module) -> dict[str, Choice]:
    """Return the network's Choices that have several options, by name. An outer one comes before those inside it."""
    return {name: m for name, m in net.named_modules() if isinstance(m, Choice) and len(m.options) > 1}
