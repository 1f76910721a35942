"""Image classification: accuracy, fitting a head, predicting on picture files, and the reports of a run."""

from .evaluation import Accuracy, evaluate, with_tta
from .prediction import label_by_model, load_predictor, predict
from .probe import fit_linear_probe, fit_linear_probes
from .reports import confusion_size, write_answers, write_confusion, write_graph
