"""An event loop in a thread of its own, for what must answer while the main thread drives the GPU."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any


class BackgroundLoop:
    def __init__(self, on_error: Callable[[Exception], object] | None = None) -> None:
        """`on_error` gets what a callback or a spawned task raises. Without it, that is logged."""
        self.loop = asyncio.new_event_loop()
        if on_error:
            self.loop.set_exception_handler(
                lambda _, context: on_error(context.get("exception") or RuntimeError(context["message"]))
            )
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """From another thread: wait for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """From the loop's own thread. The caller must keep the task."""
        task = self.loop.create_task(coroutine)
        task.add_done_callback(lambda done: done.cancelled() or done.result())
        return task

    def close(self) -> None:
        """Cancel its tasks, and wait for them to end."""
        if self._thread.is_alive():
            self.run(_cancel_others())
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
