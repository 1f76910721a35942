"""Architecture search. To add a space, subclass Space and give it a line in SPACES."""

from ..layers import Choice
from .anchors import Anchors, EachAnchor, TrainedSubnets
from .backbones import backbone_sources, handicap, require_same_pictures
from .choices import ChoiceSpace
from .contender import Contender
from .distiller import Distiller
from .fastest import Fastest
from .finetune import FineTuner, FineTuning, Remapping, SuccessiveHalving
from .fitness import Fitness, Inheritance
from .genetic import GeneticSpec
from .parts import PartSpace
from .resnet import ResNetSpace
from .screening import Screening
from .search import Search
from .space import Space
from .strategies import Progressive, Sandwich, Uniform
from .supernet import SPACES, own_space, save_supernet, space_name
from .table import load_table, search_table
from .workshop import Workshop
