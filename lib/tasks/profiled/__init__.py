"""From profile_model.py's MODEL arguments to models, each with the images to time, score and calibrate it on."""

from .arguments import load_profiled_models, read_model_weights, shared_split
from .settings import ProfiledModel, ProfileSpec
