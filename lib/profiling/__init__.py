"""What a model costs."""

from .counts import count

__all__ = ["count"]
