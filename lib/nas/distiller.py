"""Training a smaller model on the outputs of its original alone."""

from dataclasses import dataclass, replace

from .. import distributed
from ..models import Model
from ..pruning import Masking
from ..runs import Run
from ..tasks import OutputComparator
from ..training import Distillation, DistillationSpec, TrainingSetup, training_cost


@dataclass(frozen=True)
class Distiller:
    """The model as it was competes with each epoch."""

    training: TrainingSetup
    spec: DistillationSpec

    @property
    def cost(self) -> int:
        """The work of one training, as `expect` counts it."""
        return training_cost(self.training.batches, self.training.loop.epochs)

    def __call__(self, student: Model, comparator: OutputComparator, images: int, run: Run | None) -> Model:
        objective = Distillation(self.training.objective, comparator.original, self.spec)
        objective.match_features(student, comparator.batches[0])

        def validate(model: Model) -> dict[str, float]:
            return {"val_divergence": distributed.on_main(lambda: comparator(model, images).divergence)}

        training = replace(self.training, objective=objective, validate=validate).with_loop(keep_start=True)
        return (training.stage(student, Masking(), run) if run else training.fit(student, Masking(), None)).model
