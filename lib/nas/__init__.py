"""Architecture search. To add a space, subclass Space and give it a line in SPACES."""

from ..layers import Choice
from .anchors import Anchors, EachAnchor, TrainedSubnets
from .choices import ChoiceSpace
from .finetune import FineTuner, FineTuning, Remapping, SuccessiveHalving
from .fitness import Divergence, Fitness, Inheritance
from .genetic import GeneticSpec
from .parts import PartSpace
from .resnet import ResNetSpace
from .search import Search
from .space import Space
from .strategies import Progressive, Sandwich, Uniform
from .supernet import SPACES, own_space, save_supernet, space_name
from .table import load_table, search_table
