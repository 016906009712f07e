"""torchrun without its own traceback, which would bury what the ranks have said."""

import logging
import sys
from pathlib import Path

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from nvfp4_rl.errors import EXIT_MISTAKE


def main() -> int:
    for name in ("torch.distributed.elastic", run.__name__):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    parser = run.get_args_parser()
    # srun's own status may be that of another node, which it killed in response.
    parser.add_argument("--mistake-file", type=Path, help="written if a rank ends on a mistake that would recur")
    arguments = parser.parse_args()
    try:
        run.run(arguments)
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        if arguments.mistake_file and any(failure.exitcode == EXIT_MISTAKE for failure in error.failures.values()):
            arguments.mistake_file.write_text("the error above would come again.\n")
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f"Rank {rank} was killed by {failure.signal_name()}.", file=sys.stderr)
            return 1
        return failure.exitcode
    return 0


if __name__ == "__main__":
    sys.exit(main())
