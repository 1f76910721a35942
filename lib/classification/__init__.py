"""Image classification: the loss, accuracy, predicting on picture files, and the reports of a run."""

from .evaluation import Accuracy, evaluate, evaluate_splits, with_tta
from .evaluator import ClassifierEvaluator, classifier_result, describe_result
from .loss import Classification, Teacher, top1
from .prediction import label_by_model, load_classifier, predict
from .probe import fit_linear_probe
from .reports import confusion_size, write_confusion, write_graph

__all__ = [
    "Accuracy", "Classification", "ClassifierEvaluator", "Teacher", "classifier_result", "confusion_size",
    "describe_result", "evaluate", "evaluate_splits", "fit_linear_probe",
    "label_by_model", "load_classifier", "predict", "with_tta",
    "write_confusion", "write_graph",
]
