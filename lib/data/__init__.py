"""Labelled images: named sets held on the device, image folders, and users' own data sets."""

from .augment import grey, turn_hue
from .batches import BatchSpec, TrainingBatches, check_epoch_length, fit_batch_size, shuffled
from .classes import IMAGENET_CLASSES, describe_class, imagenet_classes, match_classes, unmatched
from .content import file_ids
from .dataset import IMAGENET_MEAN, IMAGENET_STD, Data, DataSpec, SplitSpec, calibration_order
from .examples import ExampleBatches
from .folders import PICTURE_EXTENSIONS, each_picture, find_pictures, is_picture, list_pictures, split_named
from .holdout import hold_out, hold_out_by_name
from .loading import dataset_key, load_data, load_test_folder, view_of
from .named import FASHION_CLASSES
from .pictures import open_header, open_picture
from .sampling import narrowed_loader, sample_examples
from .seen import (
    FOREIGN, SplitRecord, first_copies, is_among, listed_ids, pack_ids, unlisted_rules, unseen_test_pictures,
    unseen_validation_pictures,
)
from .splits import MemorySplit, PackedStore, Split, Unreadable, UnreadableError, packed, refuse_unreadable, to_float
from .tables import ColumnSpec, is_multilabel
from .views import CROP_FRACTION, INTERPOLATIONS, View, centre_view, resize
from .workers import read_in_workers
