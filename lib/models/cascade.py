"""A cascade: a fast classifier answers where it is sure, and a slower one answers the rest (Wang et al. 2022)."""

from dataclasses import asdict, replace

from torch import Tensor, nn

from .classifier import Classifier, Predictor

CASCADE = "cascade"  # the name on its card


def sureness(logits: Tensor) -> Tensor:
    """Return the gap between each picture's two largest probabilities."""
    best, next_best = logits.float().softmax(1).topk(2).values.unbind(1)
    return best - next_best


class CascadeNet(nn.Module):
    """Its two models take images in [0, 1], of the same size."""

    def __init__(self, first: Predictor, second: Predictor, threshold: float) -> None:
        super().__init__()
        self.first, self.second, self.threshold = first, second, threshold

    def forward(self, images: Tensor) -> Tensor:
        logits = self.first(images)
        unsure = (sureness(logits) < self.threshold).nonzero()[:, 0]
        return logits.index_copy(0, unsure, self.second(images[unsure])) if len(unsure) else logits


class Cascade(Classifier):
    """It takes the second model's view. The second answers where the first's `sureness` is below the threshold."""

    net: CascadeNet

    def __init__(self, first: Predictor, second: Predictor, threshold: float) -> None:
        channels = second.card.channels
        card = replace(
            second.card,
            name=CASCADE,
            options={"first": asdict(first.card), "second": asdict(second.card), "threshold": threshold},
            mean=[0.0] * channels,
            std=[1.0] * channels,
            edits={},
            bgr=False,
            one_output=False,
            probabilities=False,
            logit_layer=None,
        )
        shrinking = first.behind_shrinking(card.image_size, card.interpolation)
        super().__init__(CascadeNet(shrinking, second, threshold), card)
        self.to(second.mean.device)
