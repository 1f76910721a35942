"""Labelled images: named sets held on the device, image folders, and users' own data sets."""

from .batches import BatchSpec, TrainingBatches
from .loading import Data, DataSpec, load_data
from .splits import Split

__all__ = ["BatchSpec", "Data", "DataSpec", "Split", "TrainingBatches", "load_data"]
