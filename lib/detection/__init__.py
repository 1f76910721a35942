"""Face detection with RetinaFace (Deng et al. 2020): labels, batches, the loss, detecting and scoring."""

from .batches import FaceBatches, FaceData, Faces
from .drawing import detect_and_draw, draw_batch, with_boxes
from .inference import detect
from .labels import LabelledPicture
from .loading import FaceSpec, load_faces, load_unseen_test_set
from .loss import Detection, MultiBoxLoss, match
from ..models import PriorBox, RetinaFace
from .scoring import TestSet, describe_scores, score_files
from .starting import BACKBONES, crop_size, starting_detector
from .wider import sure_faces, unmatched_faces
