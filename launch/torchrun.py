"""torchrun without its own traceback, which would bury what the ranks have said."""

import logging
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

if __name__ == "__main__":
    for name in ("torch.distributed.elastic", run.__name__):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        sys.exit(f"Rank {rank} was killed by {failure.signal_name()}." if failure.exitcode < 0 else failure.exitcode)
