"""Image classification: accuracy, fitting a head, predicting on picture files, and the reports of a run."""

from .evaluation import Accuracy, evaluate, with_tta
from .multilabel import independent_trials, logits_of_split, map_with_interval, resampled_map
from .prediction import label_by_model, load_predictor, predict
from .probe import fit_linear_probe, fit_linear_probes
from .reports import confusion_size, write_answers, write_confusion, write_graph, write_label_answers
from .start_check import check_against_labels
