"""The parts that netcarve's scripts are made of. A module's `__all__` lists its public names."""

__version__ = "0.1.0"
__all__ = ["__version__"]
