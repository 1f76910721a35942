"""The kinds of model that the scripts work on, and what a run starts from."""

from .changes import Changes
from .classifier import ClassifierTask, ClassLabelTask, trained_classifier
from .detector import DetectorTask, face_spec_for
from .drops import Drop
from .module import ModuleTask
from .multilabel import expected_map_drop, map_drop, map_score
from .picture_scores import picture_result
from .picture_specs import LOSS_TERM_FLAGS, HeadSpec, ObjectiveSpec, PictureSpec, data_spec_for
from .pictures import PictureTask
from .pretraining import PretrainSpec, models_with_fitted_heads, pretrain
from .profiled import ProfiledModel, ProfileSpec, load_profiled_models, read_model_weights, shared_split
from .comparator import Comparison, OutputComparator, most_compared_pictures
from .table import TASKS, picture_tasks, read_start, start_of_export
from .task import TestSetEvaluator, ScoredTask, Start, StartSpec, Task
from .subsets import Pictures, choose_parts, parts_for_new_head
