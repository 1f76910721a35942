"""Real processes for the tests that need them, without paying for PyTorch's imports in each.

A process is forked from a server that has done those imports, and torchrun then forks its workers in turn, by its own
`--run-path --start-method=fork`. A `cold` process is a new interpreter, exactly as a user starts one.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import shortcuts

SERVER = multiprocessing.get_context("forkserver")
SLOW_IMPORTS = ["torch.distributed.run", "torch._dynamo", "torch.utils.tensorboard", "timm", "scipy.optimize"]
SERVER.set_forkserver_preload([*SLOW_IMPORTS, "lib.cli", "lib.nas", "shortcuts"])
TESTS = Path(__file__).resolve().parent


def _run(launcher, torchrun, words, cwd, env, outputs):
    gc.freeze()  # or each collection would copy the server's pages
    os.setsid()  # a signal to its process group must not reach the tests
    shortcuts.draws = "TEST_RENDERS" in env
    shortcuts.take()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method(None, force=True)  # so that DataLoader's workers start in their usual way
    sys.path.insert(0, str(Path(words[0]).parent))
    sys.argv = ["torchrun", *torchrun, "--run-path", "--start-method=fork", *words] if torchrun else words
    if torchrun:
        runpy.run_module(launcher, run_name="__main__")
    else:
        runpy.run_path(words[0], run_name="__main__")


class Forked:
    """As much of subprocess.Popen as the tests use."""

    def __init__(self, *arguments):
        self.process = SERVER.Process(target=_run, args=arguments)
        # The first start is the server's too. It must find what it preloads, and it loads OpenMP. Each of several nodes
        # takes all the cores for its own, so idle threads must not spin.
        paths = os.pathsep.join(map(str, (TESTS, TESTS.parent)))
        with mock.patch.dict(os.environ, PYTHONPATH=paths, OMP_WAIT_POLICY="passive"):
            self.process.start()
        self.pid, self.terminate = self.process.pid, self.process.terminate

    def poll(self):
        return self.process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self.process.join(timeout)
        if self.process.exitcode is None:
            raise subprocess.TimeoutExpired("a forked script", timeout)
        return self.process.exitcode


def start(words, env, stdout, stderr, torchrun=(), cwd=".", cold=False, launcher="torch.distributed.run"):
    """Start `python WORDS`, or `torchrun TORCHRUN WORDS`. `stdout` and `stderr` are the paths of new files."""
    words, outputs = [*map(str, words)], [Path(path).resolve() for path in (stdout, stderr)]
    for path in outputs:
        path.write_text("")
    if not cold:
        return Forked(launcher, torchrun, words, Path(cwd).resolve(), env, outputs)
    with open(outputs[0], "a") as out, open(outputs[1], "a") as err:
        launching = ["-m", launcher, *torchrun] if torchrun else []
        return subprocess.Popen([sys.executable, *launching, *words], cwd=cwd, env=env, stdout=out, stderr=err)
