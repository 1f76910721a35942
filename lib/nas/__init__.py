"""Architecture search: spaces, supernet training, inherited fitness and the genetic search."""

from ..models.architecture import arch_from_json, arch_to_json
from .genetic import Budget, Candidate, GeneticSpec, evolve, pareto_front
from .inherit import InheritedFitness
from .records import RecordedFitness, plot_pareto, write_candidates
from .space import SPACES, Space, load_arch, load_space
from .strategies import Progressive, Sandwich, Uniform
from .supernet import cost_formula, extract, load_supernet, save_supernet

__all__ = [
    "SPACES",
    "Budget",
    "Candidate",
    "GeneticSpec",
    "InheritedFitness",
    "Progressive",
    "RecordedFitness",
    "Sandwich",
    "Space",
    "Uniform",
    "arch_from_json",
    "arch_to_json",
    "cost_formula",
    "evolve",
    "extract",
    "load_arch",
    "load_space",
    "load_supernet",
    "pareto_front",
    "plot_pareto",
    "save_supernet",
    "write_candidates",
]
