"""Users' code may fork. A child that came back into ours would answer calls beside its parent."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection


def keep_from_children(connection: Connection) -> None:
    """Close a connection in forked children, so that its other end notices at once when this process dies."""
    os.register_at_fork(after_in_child=connection.close)


@contextmanager
def ending_children() -> Iterator[None]:
    """A process that is forked within this block ends there, as it would at the end of a script."""
    pid = os.getpid()
    error = None
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        if os.getpid() != pid:
            os._exit(_status_after(error))


def _status_after(error: BaseException | None) -> int:
    if error is None:
        return 0
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    traceback.print_exception(error, file=sys.stderr)
    return 1
