"""The architectures that a search may give a `resnet_nas`: the shipped spaces, and users' files."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from ..utils import JsonObject, Options, UserError, log, model_file, read_document, suggest
from ..utils.validation import Document, OneOrMore, Switch, validate, whole_number
from .architecture import MAX_STAGES, Arch, Block, Depth, Kernel, Scale, Skeleton, arch_from_json, arch_to_json
from .remap import elastic_options
from .weights import Weights


@dataclass(frozen=True)
class ResNetChoices:
    """The content of a space file."""

    skeleton: Skeleton
    depths: tuple[tuple[int, int], ...]  # least and most, per stage
    scales: tuple[float, ...]  # rising, as the kernels are
    kernels: tuple[int, ...]
    outer_kernels: tuple[int, ...] = (1,)

    @property
    def of_block(self) -> tuple[tuple[Any, ...], ...]:
        """The choices for each field of a Block."""
        return self.scales, self.outer_kernels, self.kernels

    def largest(self) -> Arch:
        """Return the architecture with the most and the largest blocks."""
        block = Block(*(choices[-1] for choices in self.of_block))
        return tuple((block,) * most for _, most in self.depths)

    def __contains__(self, arch: Arch) -> bool:
        return len(arch) == len(self.depths) and all(
            minimum <= len(blocks) <= maximum
            and all(gene in choices for block in blocks for gene, choices in zip(block, self.of_block, strict=True))
            for blocks, (minimum, maximum) in zip(arch, self.depths, strict=True)
        )

    def options(self, arch: Arch) -> Options:
        """Return what `resnet_nas` needs to build this architecture."""
        return {"arch": arch_to_json(arch), "skeleton": asdict(self.skeleton)}

    def to_json(self) -> JsonObject:
        """Return the content of its space.json."""
        choices = {name: list(getattr(self, name)) for name in ("scales", "kernels", "outer_kernels")}
        shape = {"planes": list(self.skeleton.planes), "depths": [list(pair) for pair in self.depths]}
        return asdict(self.skeleton) | shape | choices


RESNET_SPACES = {
    "tiny": ResNetChoices(Skeleton((8, 16, 32), 16, stem_stride=2), ((1, 2), (1, 3), (1, 2)), (0.5, 1.0, 1.5), (3, 5)),
    "cifar": ResNetChoices(Skeleton((16, 32, 64), 32), ((1, 3), (1, 4), (1, 3)), (0.5, 0.75, 1.0, 1.5), (3, 5)),
    "resnet50": ResNetChoices(
        Skeleton((64, 128, 256, 512), 64, stem_kernel=7, stem_stride=2, stem_pool=True),
        ((1, 6), (2, 8), (3, 12), (1, 6)),
        (0.25, 0.5, 0.75, 1.0, 1.25, 1.5),
        (3, 5, 7),
    ),
}


def _depth_range(ends: list[int]) -> list[int]:
    if len(ends) > 2 or ends[0] > ends[-1]:
        raise ValueError(f"a stage's depths are [least, most], not {ends}")
    return [ends[0], ends[-1]]


class _SpaceFile(Document):
    planes: OneOrMore[Annotated[int, whole_number(1, 8192)]]
    depths: OneOrMore[Annotated[OneOrMore[Depth], AfterValidator(_depth_range)]]
    scales: OneOrMore[Scale]
    kernels: OneOrMore[Kernel]
    outer_kernels: OneOrMore[Kernel] = Field([1])
    stem_width: Annotated[int, whole_number(1, 8192)] | None = None
    stem_kernel: Kernel = 3
    stem_stride: Annotated[int, whole_number(1, 16)] = 1
    stem_pool: Switch = False


def space_from_json(document: object, source: str = "the space") -> ResNetChoices:
    """Check the content of a space file, and build the space. `source` names the file in an error."""
    file = validate(_SpaceFile, document, source)
    if len(file.depths) != len(file.planes) or len(file.planes) > MAX_STAGES:
        raise UserError(f"{source}: planes and depths need one entry a stage, for up to {MAX_STAGES} stages")
    stem = file.stem_width or file.planes[0], file.stem_kernel, file.stem_stride, file.stem_pool
    choices = (tuple(sorted(set(listed))) for listed in (file.scales, file.kernels, file.outer_kernels))
    return ResNetChoices(Skeleton(tuple(file.planes), *stem), tuple(map(tuple, file.depths)), *choices)


def load_space(name: str) -> ResNetChoices:
    """Return a shipped space by its name, or read a YAML or JSON file."""
    if name in RESNET_SPACES:
        return RESNET_SPACES[name]
    if not Path(name).is_file():
        raise UserError(
            f"--space {name} is neither a file nor one of {', '.join(RESNET_SPACES)}{suggest(name, RESNET_SPACES)}"
        )
    return space_from_json(read_document(name), name)


def space_of(weights: Weights, name: str | None = None) -> tuple[ResNetChoices, Arch]:
    """The space that these weights can be remapped in, and their own architecture. It is the one named, else a
    supernet's own, else space.json beside the weights, else the shipped one of their stem and planes."""
    options = elastic_options(weights)
    if not options:
        advice = "train_supernet.py --space model makes a supernet of any network"
        raise UserError(
            f"{weights.source} cannot be remapped: it is neither a resnet_nas model file nor a ResNet-50; {advice}"
        )
    skeleton = Skeleton(**options["skeleton"] | {"planes": tuple(options["skeleton"]["planes"])})
    beside = model_file(weights.source).with_name("space.json")
    if name:
        spaces = [load_space(name)]
    elif weights.is_supernet:
        spaces = [space_from_json(weights.notes["resnet_nas"])]
    else:
        spaces = [*([load_space(str(beside))] if beside.is_file() else []), *RESNET_SPACES.values()]
    for space in spaces:
        if space.skeleton == skeleton:
            return space, arch_from_json(options["arch"])
    shape = ", ".join(f"{key} {value}" for key, value in asdict(skeleton).items())
    raise UserError(f"{weights.source} needs a --space with {shape}")


def load_arch(path: str, space_name: str | None = None, weights: Weights | None = None) -> tuple[Arch, ResNetChoices]:
    """An architecture file and its space: the one named, else space.json beside the file, else that of the starting
    weights, else a shipped one that contains it."""
    arch = arch_from_json(read_document(path), path)
    beside = Path(path).with_name("space.json")
    if space_name or beside.is_file():
        return arch, load_space(space_name or str(beside))
    if weights and elastic_options(weights):
        return arch, space_of(weights)[0]
    for name, space in RESNET_SPACES.items():
        if arch in space:
            log(f"{path} does not say which space it is from; using --space {name}, which contains it")
            return arch, space
    raise UserError(f"{path} is in none of the spaces {', '.join(RESNET_SPACES)}; give --space for its stem and planes")
