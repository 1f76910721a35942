"""Image classification: accuracy, fitting a head, predicting on picture files, and the reports of a run."""

from .evaluation import Accuracy, evaluate, with_tta
from .multilabel import independent_trials, logits_of_split, map_with_interval, resampled_map
from .prediction import label_by_model, load_predictor, predict
from .probe import (
    HeadWeights, cross_fitted_logits, fit_linear_probe, fit_linear_probes, fitted_heads, logits_under, set_heads,
)
from .reports import confusion_size, write_answers, write_confusion, write_graph, write_label_answers
from .start_check import check_against_labels
