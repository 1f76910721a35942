"""What the tests leave out, since it would be most of a tiny run's time. A `cold` process leaves out nothing."""

import math
import re
from pathlib import Path

from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from lib.profiling import latency

drawn = set()  # the names of the plots that this process has rendered, and `graph` for TensorBoard's
draws = True


def is_first(name):
    is_new = draws and name not in drawn
    drawn.add(name)
    return is_new


def take():
    """Render each kind of plot once, and time each model a few times only."""
    savefig, add_graph = Figure.savefig, SummaryWriter.add_graph

    def savefig_once(figure, file, **options):
        if is_first(re.search(r"[\w-]+\.png|$", Path(getattr(file, "name", file)).name)[0]):
            savefig(figure, file, **options)

    def add_graph_once(*arguments):
        if is_first("graph"):
            add_graph(*arguments)

    Figure.savefig, SummaryWriter.add_graph = savefig_once, add_graph_once
    latency.MAX_TIMES_A_SECOND, latency.BURST_CALLS, latency.STEADY = 1, 1, math.inf
