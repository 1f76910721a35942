"""Search spaces of `resnet_nas` architectures: the shipped ones, users' files, and moves within one."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ..checkpoint import model_file
from ..cli.parser import SWITCH_WORDS
from ..errors import UserError, suggest
from ..files import read_document
from ..log import say
from ..models import architecture as limits
from ..models.architecture import Arch, Block, Skeleton, arch_from_json, arch_to_json
from ..models.remap import elastic_options
from ..weights import Weights

__all__ = ["SPACES", "Space", "load_arch", "load_space", "space_of"]


@dataclass(frozen=True)
class Space:
    skeleton: Skeleton
    depths: tuple[tuple[int, int], ...]  # least and most, per stage
    scales: tuple[float, ...]  # rising, as the kernels are
    kernels: tuple[int, ...]
    outer_kernels: tuple[int, ...] = (1,)

    @property
    def genes(self) -> tuple[tuple[Any, ...], ...]:
        """The choices for each field of a Block."""
        return self.scales, self.outer_kernels, self.kernels

    def largest(self) -> Arch:
        return tuple((Block(*(choices[-1] for choices in self.genes)),) * most for _, most in self.depths)

    def smallest(self) -> Arch:
        return tuple((Block(*(choices[0] for choices in self.genes)),) * least for least, _ in self.depths)

    def sample(self, rng: random.Random) -> Arch:
        return tuple(
            tuple(Block(*map(rng.choice, self.genes)) for _ in range(rng.randint(*depths))) for depths in self.depths
        )

    def __contains__(self, arch: Arch) -> bool:
        return len(arch) == len(self.depths) and all(
            least <= len(blocks) <= most
            and all(gene in choices for block in blocks for gene, choices in zip(block, self.genes, strict=True))
            for blocks, (least, most) in zip(arch, self.depths, strict=True)
        )

    def neighbours(self, arch: Arch) -> Iterator[Arch]:
        """Every architecture with one gene changed, or with one stage a block shorter or longer."""
        for stage, (blocks, (least, most)) in enumerate(zip(arch, self.depths, strict=True)):
            variants = [blocks[:-1]] if len(blocks) > least else []
            if len(blocks) < most:
                variants += [(*blocks, block) for block in dict.fromkeys((self.smallest()[0][0], blocks[-1]))]
            for index, block in enumerate(blocks):
                for name, choices in zip(Block._fields, self.genes, strict=True):
                    changed = (block._replace(**{name: choice}) for choice in choices)
                    variants += [(*blocks[:index], new, *blocks[index + 1 :]) for new in changed if new != block]
            yield from ((*arch[:stage], variant, *arch[stage + 1 :]) for variant in variants)

    def mutate(self, arch: Arch, rng: random.Random) -> Arch:
        return rng.choice(list(self.neighbours(arch)) or [arch])

    def crossover(self, first: Arch, second: Arch, rng: random.Random) -> Arch:
        """The first parent's blocks up to a random cut, and the second's from there on."""
        stage, index = rng.choice([(s, i) for s, blocks in enumerate(first) for i in range(len(blocks))])
        return (*first[:stage], first[stage][: index + 1] + second[stage][index + 1 :], *second[stage + 1 :])

    def encode(self, arch: Arch) -> list[int]:
        """Each gene's place among its choices, counted from 1, and zeros for the blocks that are not there."""
        code = []
        for blocks, (_, most) in zip(arch, self.depths, strict=True):
            code += [1 + choices.index(g) for block in blocks for g, choices in zip(block, self.genes, strict=True)]
            code += [0] * len(self.genes) * (most - len(blocks))
        return code

    def beyond(self, seen: Sequence[Arch]) -> Iterator[Arch]:
        """Cost falls with every gene, so single steps connect all affordable architectures: if one is left, one is
        next to something seen."""
        for arch in seen:
            yield from self.neighbours(arch)

    def options(self, arch: Arch) -> dict[str, Any]:
        """What `resnet_nas` needs to build this architecture."""
        return {"arch": arch_to_json(arch), "skeleton": asdict(self.skeleton)}

    def to_json(self) -> dict[str, Any]:
        choices = {name: list(getattr(self, name)) for name in ("scales", "kernels", "outer_kernels")}
        shape = {"planes": list(self.skeleton.planes), "depths": [list(pair) for pair in self.depths]}
        return asdict(self.skeleton) | shape | choices


SPACES = {
    "tiny": Space(Skeleton((8, 16, 32), 16, stem_stride=2), ((1, 2), (1, 3), (1, 2)), (0.5, 1.0, 1.5), (3, 5)),
    "cifar": Space(Skeleton((16, 32, 64), 32), ((1, 3), (1, 4), (1, 3)), (0.5, 0.75, 1.0, 1.5), (3, 5)),
    "resnet50": Space(
        Skeleton((64, 128, 256, 512), 64, stem_kernel=7, stem_stride=2, stem_pool=True),
        ((1, 6), (2, 8), (3, 12), (1, 6)),
        (0.25, 0.5, 0.75, 1.0, 1.25, 1.5),
        (3, 5, 7),
    ),
}


def _listed(value: Any, what: str) -> list[Any]:
    values = value if isinstance(value, list) else [value]
    if not values:
        raise ValueError(f"{what} is empty")
    return values


def _depth_range(entry: Any) -> tuple[int, int]:
    ends = [limits.whole(depth, "a depth", limits.MOST_BLOCKS) for depth in _listed(entry, "a stage's depths")]
    if len(ends) > 2 or ends[0] > ends[-1]:
        raise ValueError(f"a stage's depths are [least, most], not {ends}")
    return ends[0], ends[-1]


def _parse(document: Any) -> Space:
    if not isinstance(document, dict):
        raise ValueError("a space is a mapping with planes, depths, scales and kernels")
    given = {key.strip().lower().replace("-", "_"): value for key, value in document.items()}
    known = [field.name for field in (*fields(Skeleton), *fields(Space)[1:])]
    for key in given:
        if key not in known:
            raise ValueError(f"a space has no key {key!r}{suggest(key, known)}")
    for key in ("planes", "depths", "scales", "kernels"):
        if key not in given:
            raise ValueError(f"{key} is missing")
    planes = tuple(limits.whole(width, "planes", 8192) for width in _listed(given["planes"], "planes"))
    depths = tuple(map(_depth_range, _listed(given["depths"], "depths")))
    if len(depths) != len(planes) or len(planes) > limits.MOST_STAGES:
        raise ValueError(f"planes and depths need one entry a stage, for up to {limits.MOST_STAGES} stages")
    pool = SWITCH_WORDS.get(str(_listed(given.get("stem_pool", False), "stem_pool")[0]).lower())
    if pool is None:
        raise ValueError("stem_pool must be true or false")
    skeleton = Skeleton(
        planes,
        limits.whole(given.get("stem_width", planes[0]), "stem_width", 8192),
        limits.kernel(given.get("stem_kernel", 3)),
        limits.whole(given.get("stem_stride", 1), "stem_stride", 16),
        pool,
    )
    scales = {limits.number(scale, "a scale", limits.LARGEST_SCALE) for scale in _listed(given["scales"], "scales")}
    kernels, outer = ({*map(limits.kernel, _listed(given.get(key, 1), key))} for key in ("kernels", "outer_kernels"))
    return Space(skeleton, depths, tuple(sorted(scales)), tuple(sorted(kernels)), tuple(sorted(outer)))


def space_from_json(document: Any, source: str = "the space") -> Space:
    try:
        return _parse(document)
    except ValueError as error:
        raise UserError(f"{source}: {error}") from None


def load_space(name: str) -> Space:
    """A shipped space, or a YAML or JSON file."""
    if name in SPACES:
        return SPACES[name]
    if not Path(name).is_file():
        raise UserError(f"--space {name} is neither a file nor one of {', '.join(SPACES)}{suggest(name, SPACES)}")
    return space_from_json(read_document(name), name)


def space_of(weights: Weights, name: str | None = None) -> tuple[Space, Arch]:
    """The space that these weights can be remapped in, and their own architecture. It is the one named, else a
    supernet's own, else space.json beside the weights, else the shipped one of their stem and planes."""
    options = elastic_options(weights)
    if not options:
        raise UserError(
            f"{weights.source} is neither a resnet_nas model file nor a ResNet-50, so it cannot be remapped"
        )
    skeleton = Skeleton(**options["skeleton"] | {"planes": tuple(options["skeleton"]["planes"])})
    beside = model_file(weights.source).with_name("space.json")
    if name:
        spaces = [load_space(name)]
    elif weights.is_supernet:
        spaces = [space_from_json(weights.notes["space"])]
    else:
        spaces = [*([load_space(str(beside))] if beside.is_file() else []), *SPACES.values()]
    for space in spaces:
        if space.skeleton == skeleton:
            return space, arch_from_json(options["arch"])
    shape = ", ".join(f"{key} {value}" for key, value in asdict(skeleton).items())
    raise UserError(f"{weights.source} needs a --space with {shape}")


def load_arch(path: str, space_name: str | None = None, weights: Weights | None = None) -> tuple[Arch, Space]:
    """An architecture file and its space: the one named, else space.json beside the file, else that of the starting
    weights, else a shipped one that contains it."""
    arch = arch_from_json(read_document(path), path)
    beside = Path(path).with_name("space.json")
    if space_name or beside.is_file():
        return arch, load_space(space_name or str(beside))
    if weights and elastic_options(weights):
        return arch, space_of(weights)[0]
    for name, space in SPACES.items():
        if arch in space:
            say(f"{path} does not say which space it is from; using --space {name}, which contains it")
            return arch, space
    raise UserError(f"{path} is in none of the spaces {', '.join(SPACES)}; give --space for its stem and planes")
