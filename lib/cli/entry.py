"""Running a script's main function, and turning the ways it can end into exit statuses."""

import io
import os
import sys
import time
from collections.abc import Callable, Sequence

from ..errors import UserError
from .parser import Args, Parser

__all__ = ["launch"]

PEER_GRACE_SECONDS = 10
# PyTorch's own words for mistakes that show only once a step is tried, and their mends.
ADVICE = {
    "CUDA out of memory": "the GPU ran out of memory; raise --accumulate, or lower --batch-size or --eval-batch-size",
    "Expected more than 1 value per channel": "BatchNorm needs two images per process and pass; raise --batch-size",
}


def launch(parser: Parser, main: Callable[[Args], None], argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name must not be able to end a run
    try:
        main(parser.read(argv))
    except (ValueError, RuntimeError) as error:
        advice = (mend for words, mend in ADVICE.items() if words in str(error))
        message = " ".join(str(error).splitlines()) if isinstance(error, UserError) else next(advice, None)
        if message is None:
            raise
        if os.environ.get("RANK", "0") != "0":
            # Rank 0 has nearly always met the same mistake, and the launcher ends this process once it has said so.
            time.sleep(PEER_GRACE_SECONDS)
        print(f"{parser.prog}: error: {message}", file=sys.stderr, flush=True)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    from .. import distributed

    distributed.finish()
