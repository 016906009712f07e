"""torchrun as our jobs need it. It takes the same options.

- On one node its store listens only on loopback, and holds no pickles.
- After a signal it waits for the ranks, where torchrun would kill them 30 seconds into their save.
- It prints no traceback of its own, which would bury what the ranks have said.
"""

import logging
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any

import psutil
from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from nvfp4_rl.patches import loopback


def main() -> None:
    for name in ("torch.distributed.elastic", run.__name__):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    options = run.parse_args(sys.argv[1:])
    _pass_signals_on(options)
    store = _meet_on_loopback(options) if run.parse_min_max_nnodes(options.nnodes) == (1, 1) else None
    try:
        run.run(options)
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        sys.exit(f"Rank {rank} was killed by {failure.signal_name()}." if failure.exitcode < 0 else failure.exitcode)
    del store  # it had to live until here


def _meet_on_loopback(options: Namespace) -> TCPStore:
    store = loopback.serve_store()
    options.standalone = False
    options.rdzv_backend = "static"
    options.rdzv_endpoint = f"{loopback.ADDRESS}:{store.port}"
    return store


def _pass_signals_on(options: Namespace) -> None:
    def pass_on(number: int, _: Any) -> None:
        if not (ranks := psutil.Process().children()):
            sys.exit(128 + number)
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    options.signals_to_handle = "SIGQUIT"  # the way to end ranks that hang
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)


if __name__ == "__main__":
    main()
