"""The index of a WebDataset shard: where each sample's picture lies in the .tar file, and its label.

With it, a picture is read as from a folder, so order, resumes and evaluation do not depend on the shards' sizes.
"""

import hashlib
import json
import os
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import torch

from ..utils import Progress, UserError, first_line, write_json
from .folders import is_picture
from .workers import read_in_workers

Sample = tuple[str, int, int, str]  # the picture's name, offset and size, and the label as it is written
NO_LABEL = "-1"  # as the Hub's data sets write it; JSON's null means the same
INDEX_VERSION = 2
COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # how gzip, bzip2, xz and zstd begin


def _key(member: tarfile.TarInfo) -> str:
    """The files of a sample follow each other, and have the same path up to the first dot of their names."""
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _members(file: IO[bytes]) -> list[tarfile.TarInfo]:
    """tarfile takes a damaged header for the end of the archive. A true end has only blocks of zeros after it."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = archive.getmembers()
    file.seek(archive.offset)
    rest = file.read(1 << 24)
    if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0") or file.read(1):
        raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")
    return [member for member in members if not member.isdir() and not os.path.basename(member.name).startswith(".")]


def _label(file: IO[bytes], key: str, members: Sequence[tarfile.TarInfo]) -> str:
    by_extension = {member.name[len(key) :].lower(): member for member in members}
    member = by_extension.get(".cls") or by_extension.get(".json")
    if not member:
        raise UserError(f"{key} has no label; a sample is KEY.jpg with its class number in KEY.cls, next to it")
    file.seek(member.offset_data)
    try:
        text: Any = file.read(member.size).decode("utf-8-sig")
        written = text if ".cls" in by_extension else json.loads(text)["label"]
        label = NO_LABEL if written is None else str(written).strip()
    except (ValueError, KeyError, TypeError):
        label = ""
    if not label or not label.isprintable():
        raise UserError(f"{member.name} has no label; write it as text in KEY.cls, or under `label` in KEY.json")
    return label


def _read_index(shard: Path) -> list[Sample]:
    samples = []
    with open(shard, "rb") as file:
        if file.peek().startswith(COMPRESSED):
            raise UserError("it is compressed, so its pictures cannot be read in any order; unpack it to a plain .tar")
        for key, group in groupby(_members(file), _key):
            members = [*group]
            pictures = [member for member in members if is_picture(member.name.rpartition("/")[2])]
            if len(pictures) != 1:
                advice = "a sample has one, next to its label: write shards with `tar --sort=name`"
                raise UserError(f"{key} has {len(pictures)} pictures; {advice}")
            if not all(member.isreg() for member in members):
                raise UserError(f"{key} is a link; write shards with `tar --dereference --hard-dereference`")
            samples.append((pictures[0].name, pictures[0].offset_data, pictures[0].size, _label(file, key, members)))
    return samples


def _cached_index(shard: Path) -> list[Sample]:
    """Reading every header of ImageNet from a cluster's disk takes minutes, so it is done once."""
    status = shard.stat()
    identity = repr((INDEX_VERSION, shard.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    cache = Path(torch.hub.get_dir(), "netcarve-shards", f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json")
    with suppress(OSError, ValueError):
        return json.loads(cache.read_bytes())
    samples = _read_index(shard)
    with suppress(OSError):  # a read-only home
        cache.parent.mkdir(parents=True, exist_ok=True)
        write_json(cache, samples, indent=None)
    return samples


@dataclass
class _Indexer:
    """The data set that a worker sees: an item is a shard's index, or what is wrong with the shard."""

    shards: Sequence[Path]

    def __getitem__(self, number: int) -> object:
        shard = self.shards[number]
        try:
            return json.dumps(_cached_index(shard))  # a DataLoader would look for tensors in every row of a list
        except UserError as error:
            return UserError(f"the shard {shard}: {error}")
        except (tarfile.TarError, OSError) as error:
            return UserError(f"the shard {shard} is damaged ({first_line(error)}); copy it again, or remove it")


def read_indexes(shards: Sequence[Path], workers: int) -> Iterator[list[Sample]]:
    """Yield the samples of each shard."""
    progress = Progress(len(shards), unit="shard")
    for index in read_in_workers(_Indexer(shards), range(len(shards)), workers, torch.device("cpu")):
        if isinstance(index, UserError):
            raise index
        yield json.loads(index)
        progress.tick("indexing")
    progress.close()
