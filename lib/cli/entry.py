"""Running a script's main function: opening its run folder, and turning the ways it can end into exit statuses."""

import errno
import gc
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

from .. import distributed
from ..distributed import peers
from ..runs import DataRecord, Run, remove_empty_replacement, resuming
from ..utils import UserError, WriteError, cannot_write, end_progress, first_line, is_out_of_memory, log
from .args import Args
from .parser import Parser

PEER_GRACE_SECONDS = 10


def open_run(args: Args, data: DataRecord | None = None, *, aside: bool = False, makes_model: bool = True) -> Run:
    """Check for flags that do nothing, and claim the run folder. Call it last, so that a mistake leaves nothing behind.

    The other arguments are those of `Run`.
    """
    origin = args.origin
    args.check_unused(data.unused_flags() if data else None)
    pretrain_epochs = getattr(args, "pretrain_epochs", 0)  # None trains only a network with no starting weights
    if pretrain_epochs or (pretrain_epochs is None and not (args.init or args.pretrained)):
        args.hold("it would outdate the pre-training", "max_steps")
    if origin.open_inner:
        return origin.open_inner(args, data, makes_model)
    how = {"resume": args.resume, "overwrite": args.overwrite, "script_file": origin.script_file}
    how |= {"typed": None if args.resumed else origin.typed}
    return Run(origin.script, args.out, args.settings(), data=data, aside=aside, makes_model=makes_model, **how)


def _advice(error: Exception) -> str | None:
    """For a user's mistake, and for those that show only once the work is tried."""
    if isinstance(error, UserError):
        return " ".join(str(error).splitlines())
    if is_out_of_memory(error):
        return "out of memory; raise --accumulate, or lower --batch-size, --eval-batch-size or --image-size"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return str(cannot_write(error.filename or "a file", error))
    if "Expected more than 1 value per channel" in str(error):
        return "BatchNorm needs two images per process and pass; raise --batch-size"
    return None


def _thread_failed(failure: Any) -> None:
    """TensorBoard's writer meets a full disk in a thread. The main thread then meets it too, and reports it."""
    if _advice(failure.exc_value) is None:
        threading.__excepthook__(failure)


def _stop(number: int, _frame: object) -> NoReturn:
    """Outside the loop, which saves first, there is nothing to save that a resume does not make again."""
    raise SystemExit(128 + number)


def launch(parser: Parser, main: Callable[[Args], object], argv: Sequence[str] | None = None) -> None:
    """Read the flags and call `main`. A user's mistake ends in one line and status 2; a signal prints how to resume."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name must not be able to end a run
    signal.signal(signal.SIGTERM, _stop)
    threading.excepthook = _thread_failed
    gc.freeze()  # later garbage collections then skip the imported libraries, which saves 0.3 s in each
    folder = resuming.earlier_attempt()
    if folder:
        log(f"restarted by torchrun; resuming {folder}")
        argv = ["--resume", "--out", folder]
    try:
        with ExitStack() as stack:
            stack.callback(end_progress)
            main(parser.read(argv))
    except (KeyboardInterrupt, SystemExit) as stop:
        if resuming.command:
            log(f"stopped; continue with: {resuming.command}")
        sys.exit(stop.code if isinstance(stop, SystemExit) else 128 + signal.SIGINT)
    except Exception as error:
        advice = _advice(error)
        first = peers.first_to_fail(advice or f"{type(error).__name__}: {first_line(error)}")
        if first is False:
            sys.exit(1)
        if advice is None:
            raise
        may_resume = isinstance(error, WriteError) or not isinstance(error, UserError)
        if resuming.folder and distributed.is_main() and not may_resume:
            remove_empty_replacement(resuming.folder)
        if first is None and os.environ.get("LOCAL_RANK", "0") != "0":
            # The node's first process has nearly always met the same mistake, and torchrun then ends this one.
            time.sleep(PEER_GRACE_SECONDS)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(f"{parser.prog}: error: {advice}", file=sys.stderr, flush=True)
        sys.exit(2)
    distributed.finish()
