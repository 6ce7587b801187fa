"""Runs only the newest of a stream of requests, off the kernel's thread so that the controls stay alive."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from threading import Event, RLock
from typing import Generic, TypeVar

from tilegrad.cancelling import run_until
from tilegrad.errors import TilegradError

_Answer = TypeVar("_Answer")
DEBOUNCE_S = 0.3


@dataclass
class _Request(Generic[_Answer]):
    work: Callable[[], _Answer]
    stop: Event = field(default_factory=Event)
    future: Future[_Answer] | None = None


class Latest(Generic[_Answer]):
    """`deliver` gets the answer to the newest request, or `fail` its error. With no event loop that is at once."""

    def __init__(self, deliver: Callable[[_Answer], None], fail: Callable[[TilegradError], None]) -> None:
        self._deliver, self._fail = deliver, fail
        self._worker = ThreadPoolExecutor(1, "tilegrad")
        self._job: _Request[_Answer] | None = None  # requested and not yet delivered
        self.lock = RLock()  # held during a delivery: a kernel may run cells and callbacks on different threads

    @property
    def is_pending(self) -> bool:
        return self._job is not None

    def request(self, work: Callable[[], _Answer]) -> None:
        """This stops any request before it."""
        with self.lock:
            self.cancel()
            job = self._job = _Request(work)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self.flush()
        else:
            loop.call_later(DEBOUNCE_S, self._start, job, loop)

    def cancel(self) -> None:
        with self.lock:
            job, self._job = self._job, None
        if job is not None:
            job.stop.set()

    def flush(self) -> None:
        """Wait for the newest request and deliver it. An interrupt stops it."""
        while (job := self._newest()) is not None:
            try:
                wait([self._started(job)])
            except KeyboardInterrupt:
                self.cancel()
                self._fail(TilegradError("Interrupted."))
                raise
            self._finish(job)

    def _newest(self) -> _Request[_Answer] | None:
        with self.lock:
            return self._job

    def _started(self, job: _Request[_Answer]) -> Future[_Answer]:
        with self.lock:
            job.future = job.future or self._worker.submit(run_until, job.stop, job.work)
            return job.future

    def _start(self, job: _Request[_Answer], loop: asyncio.AbstractEventLoop) -> None:
        if job is self._job:
            self._started(job).add_done_callback(lambda _future: loop.call_soon_threadsafe(self._finish, job))

    def _finish(self, job: _Request[_Answer]) -> None:
        with self.lock:
            if job is self._job:
                self._job = None
                self._hand_over(self._started(job))

    def _hand_over(self, finished: Future[_Answer]) -> None:
        try:
            self._deliver(finished.result())
        except TilegradError as error:
            self._fail(error)
        except Exception as error:
            # A notebook sends a callback's traceback to its log, where few look.
            self._fail(TilegradError(f"The work stopped: {type(error).__name__}: {error}"))
            raise
