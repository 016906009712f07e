"""One worker, as its sampler sees it. Nothing here blocks, whatever the worker does."""

import asyncio
import pickle
import signal
import socket
import struct
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from nvfp4_rl.envs.math.equivalence import are_equal
from nvfp4_rl.envs.workers.fork_server import ForkServer, Started

_LENGTH = struct.Struct("!i")  # what a `Connection` puts before each message


class Channel:
    """The event loop's end of a `Connection`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def of(cls, connection: Connection) -> Self:
        with connection:
            own = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        return cls(*await asyncio.open_unix_connection(sock=own))

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        if not self._writer.is_closing():
            self._writer.write(_LENGTH.pack(len(data)) + data)

    async def receive(self) -> Any:
        [length] = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        return pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()


class Process:
    def __init__(self, fork_server: ForkServer, started: Started, calls: Channel, comparisons: Channel) -> None:
        self.calls = calls
        self.activity = started.activity
        self.is_comparing = False
        self._fork_server = fork_server
        self._pid = started.pid
        self._comparisons = comparisons

    @classmethod
    async def of(cls, fork_server: ForkServer, started: Started) -> Self:
        return cls(fork_server, started, await Channel.of(started.calls), await Channel.of(started.comparisons))

    async def compare_for_it(self) -> None:
        """Answer its questions to the math graders, until it ends."""
        with suppress(EOFError, ConnectionError):
            while True:
                label, value = await self._comparisons.receive()
                self.is_comparing = True
                self._comparisons.send(await asyncio.to_thread(are_equal, label, value))
                self.is_comparing = False

    async def kill(self) -> str:
        """End it with all that it started, and say how it ended."""
        status = await asyncio.to_thread(self._fork_server.end_worker, self._pid)
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def close(self) -> None:
        """Let it end by itself."""
        self.calls.close()
        self._comparisons.close()
