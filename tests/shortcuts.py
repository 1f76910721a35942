"""What the tests leave out, since it would be most of a tiny run's time. A `cold` process leaves out nothing."""

import math
import os
import re
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock

import cpuinfo
from matplotlib.figure import Figure
from torch._export import utils as export_utils
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils.module_tracker import ModuleTracker
from torch.utils.tensorboard import SummaryWriter

from lib import distributed, fastest  # noqa: F401
from lib.data import folder_splits, loading
from lib.profiling import latency
from lib.utils import plots
from lib.utils.files import atomic

OF_EVERY_RUN = ("curves.png", "confusion.png", "density.png", "widths.png", "layers.png")
TRACKER_HOOKS = {name: getattr(ModuleTracker, name) for name in ("_fw_pre_hook", "_fw_post_hook")}
drawn = set()  # the names of the plots that this process has rendered, and `graph` for TensorBoard's
draws = True


def is_first(name):
    is_new = draws and name not in drawn
    drawn.add(name)
    return is_new


def take():
    """Render each kind of plot once, draw those OF_EVERY_RUN only then, and time each model a few times only.

    A run that names no runtime stays in PyTorch, the CPU is not asked for its name, and no write waits for the disk.
    A search has no students that would have to be downloaded, and frees no memory between its stages. Pictures are
    read in workers only under --workers.
    """
    figure, savefig, add_graph = plots.figure, Figure.savefig, SummaryWriter.add_graph

    def savefig_once(figure, file, **options):
        if is_first(re.search(r"[\w-]+\.png|$", Path(getattr(file, "name", file)).name)[0]):
            savefig(figure, file, **options)

    @contextmanager
    def figure_once(path, columns=1, *more, **options):
        if Path(path).name in OF_EVERY_RUN and (Path(path).name in drawn or not draws):
            with atomic(path):
                yield MagicMock() if columns == 1 else [MagicMock()] * columns
        else:
            with figure(path, columns, *more, **options) as axes:
                yield axes

    def add_graph_once(*arguments):
        if is_first("graph"):
            add_graph(*arguments)

    plots.figure, Figure.savefig, SummaryWriter.add_graph = figure_once, savefig_once, add_graph_once
    latency.MAX_TIMES_A_SECOND, latency.BURST_CALLS, latency.STEADY = 1, 1, math.inf
    sys.modules["lib.fastest.students"].SMALL_BACKBONES = ()
    distributed.return_freed_memory = lambda: None
    folder_splits.workers_of = loading.workers_of = lambda spec: spec.workers or 0
    os.fsync = lambda descriptor: None
    latency.USUAL_RUNTIME, cpuinfo.get_cpu_info = "pytorch", lambda: {"brand_raw": "a test's CPU"}
    latency.WARMUP, latency.MIN_TURNS = 1, 2
    # torchrun reads the source of its whole stack for the name in a log line.
    dynamic_rendezvous.get_method_name = lambda depth=2: ""
    # PyTorch builds the same tables for each export, and tracks modules for MACs that are only read in total.
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
    export_utils._materialize_cpp_cia_ops = cache(export_utils._materialize_cpp_cia_ops)
    for name in TRACKER_HOOKS:
        setattr(ModuleTracker, name, lambda *_: None)
