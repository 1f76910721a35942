"""Files for ncnn (nihui and others, at Tencent): converting a model by its pnnx, and running them."""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..models import RAW_PARTS, AnyModule, Card, Detector, Model, PriorBox, decode_faces
from ..utils import UserError, format_list, read_bytes, read_json, tensors_in, write_json
from .graphs import TRACED_PICTURE, for_tracing, metadata
from .runtimes import FileModel, as_outputs, as_traced, require

OTHER_PICTURE = (227, 301)  # a second size tells pnnx which sides are free
HALF_PRECISIONS = ("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage")
# ncnn crashes on some graphs, so each is first run in a process of its own.
TRIAL = """
import json, sys, ncnn, numpy
net = ncnn.Net()
if net.load_param(sys.argv[1]) or net.load_model(sys.argv[2]):
    sys.exit(1)
extractor = net.create_extractor()
for number, shape in enumerate(json.loads(sys.argv[3])):
    zeros = numpy.zeros(shape[1:], "float32")
    extractor.input(f"in{number}", ncnn.Mat(zeros).clone())
sys.exit(any(extractor.extract(name)[0] for name in net.output_names()))
"""


class _Raw(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(inputs[0] if len(inputs) == 1 else inputs, raw=True)


def _examples(model: Model) -> list[list[Tensor]]:
    """The inputs for one example and, if sizes are free, for another."""
    if isinstance(model, Detector):
        return [[torch.rand(1, 3, *sides)] for sides in (TRACED_PICTURE, OTHER_PICTURE)]
    others = model.other_shapes[-1:] if isinstance(model, AnyModule) else []
    return [tensors_in(example) for example in (model.example(), *others)]


def _lacking_operations(param: Path) -> list[str]:
    """pnnx leaves what it cannot convert in the file, by PyTorch's name for it."""
    import ncnn

    kinds = (line.split()[0] for line in param.read_text(encoding="utf-8").splitlines()[2:])
    return [kind for kind in dict.fromkeys(kinds) if ncnn.layer_to_index(kind) < 0]


@torch.no_grad()
def write_ncnn(model: Model, param: Path) -> None:
    """Write a .param file, its .bin, and a .json with the `metadata`. pnnx litters their folder."""
    traced, weights = for_tracing(model), param.with_suffix(".bin")
    examples = _examples(traced)
    torch.jit.trace(_Raw(traced).eval(), tuple(examples[0]), check_trace=False).save(str(param.with_name("traced.pt")))
    shapes = [json.dumps([x.shape for x in inputs], separators=(",", ":")) for inputs in examples]
    pnnx = Path(find_spec("pnnx").origin).with_name("pnnx")  # type: ignore[arg-type, union-attr]
    command = [str(pnnx), "traced.pt", "fp16=0", f"ncnnparam={param.name}", f"ncnnbin={weights.name}"]
    command += [
        f"{key}={input_shape[1:-1]}" for key, input_shape in zip(("inputshape", "inputshape2"), shapes, strict=False)
    ]
    refusal = f"ncnn cannot take {model.card.name}"
    done = subprocess.run(command, cwd=param.parent, capture_output=True, errors="replace")
    if done.returncode:
        raise UserError(f"{refusal}: pnnx fails at `{done.stderr.strip().splitlines()[-1]}`; use another runtime")
    lacking = _lacking_operations(param)
    if lacking:
        raise UserError(f"{refusal}: it has no operation {format_list(lacking)}; use another runtime")
    trial = [sys.executable, "-c", TRIAL, param.name, weights.name, shapes[0]]
    done = subprocess.run(trial, cwd=param.parent, capture_output=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0] or "it crashes"
        raise UserError(f"{refusal}: what pnnx makes of it does not run ({cause}); use another runtime")
    facts = {key: json.loads(value) for key, value in metadata(model).items()}
    write_json(
        param.with_suffix(".json"), facts | ({"priors": asdict(model.priors)} if isinstance(model, Detector) else {})
    )


class NcnnModel(FileModel):
    """The files of `write_ncnn`, in float32 and with as many threads as PyTorch has.

    ncnn cannot make a detector's priors for any size, so its raw outputs are decoded here.
    """

    takes_one = True

    def __init__(self, param: Path, card: Card) -> None:
        require(["ncnn"])
        super().__init__(nn.Identity(), card)
        self.name, self.contents = str(param), [read_bytes(param.with_suffix(end), 2048) for end in (".param", ".bin")]
        self._open()
        priors = read_json(param.with_suffix(".json"), 16).get("priors")
        self.priors = priors and PriorBox.of(**priors)

    def _open(self) -> None:
        """ncnn lays some weights out for the number of threads that it has as it loads them."""
        import ncnn

        self.graph, self.as_mat, self.threads = ncnn.Net(), ncnn.Mat, torch.get_num_threads()
        self.graph.opt.num_threads, self.graph.opt.openmp_blocktime = self.threads, 0
        for option in HALF_PRECISIONS:
            setattr(self.graph.opt, option, False)
        with tempfile.TemporaryDirectory() as folder:
            param, weights = Path(folder, "model.param"), Path(folder, "model.bin")
            param.write_bytes(self.contents[0])
            weights.write_bytes(self.contents[1])
            if self.graph.load_param(str(param)) or self.graph.load_model(str(weights)):
                raise UserError(f"ncnn cannot open {self.name} and the .bin beside it; check the files")

    def run(self, images: Tensor) -> Any:
        if self.threads != torch.get_num_threads():
            self._open()
        extractor, inputs = self.graph.create_extractor(), tensors_in(as_traced(images, self.card))
        for number, tensor in enumerate(inputs):
            extractor.input(f"in{number}", self.as_mat(tensor[0].numpy()).clone())
        names = (f"out{number}" for number in range(len(self.graph.output_names())))
        outputs = as_outputs([np.array(extractor.extract(name)[1])[None] for name in names], images)
        return decode_faces(self.priors, outputs.split(RAW_PARTS, -1), images.shape[2:]) if self.priors else outputs
