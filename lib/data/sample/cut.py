"""Cut the bundled sample from Fashion-MNIST: python lib/data/sample/cut.py DATA_DIR

It takes the first 600 training and 100 test images of each class, unchanged and in their original order.
"""

import sys
from pathlib import Path

import numpy as np
from torchvision.datasets import FashionMNIST


def cut(data_dir: str) -> dict[str, np.ndarray]:
    """Take equally many images of each class."""
    arrays = {}
    for split, per_class in (("train", 600), ("test", 100)):
        full = FashionMNIST(data_dir, train=split == "train", download=True)
        labels = full.targets.numpy()
        kept = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
        arrays[f"{split}_images"] = full.data.numpy()[kept]
        arrays[f"{split}_labels"] = labels[kept].astype(np.uint8)
        arrays[f"{split}_places"] = kept.astype(np.uint16)
    return arrays


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    np.savez_compressed(Path(__file__).with_name("fashion.npz"), allow_pickle=False, **cut(sys.argv[1]))
