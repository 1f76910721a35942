"""netcarve as a library, for any nn.Module: it needs no labels, flags or script.

`batches` is a list, a DataLoader or a Dataset of the network's inputs: tensors, tuples of arguments, or dicts of
keyword arguments. No call changes the network that it is given, or depends on the caller's autograd, autocast and
precision settings.
"""

from .files import export, load, save
from .measuring import compare, profile
from .searching import Found, fastest
from .shrinking import distill, prune_channels, sparsify

__all__ = ["Found", "compare", "distill", "export", "fastest", "load", "profile", "prune_channels", "save", "sparsify"]
