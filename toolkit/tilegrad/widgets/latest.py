"""Runs only the newest of a stream of requests, off the kernel's thread so that the controls stay alive."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from threading import Event, RLock
from typing import Generic, TypeVar

from tilegrad.cancelling import run_until

_Answer = TypeVar("_Answer")
DEBOUNCE_S = 0.3


@dataclass
class _Job(Generic[_Answer]):
    work: Callable[[], _Answer]
    stop: Event = field(default_factory=Event)
    future: Future[_Answer] | None = None


class Latest(Generic[_Answer]):
    """`deliver` gets the finished future of the newest request. With no event loop, as in a script, that is at once."""

    def __init__(self, deliver: Callable[[Future[_Answer]], None]) -> None:
        self._deliver = deliver
        self._worker = ThreadPoolExecutor(1, "tilegrad")
        self._job: _Job[_Answer] | None = None  # requested and not yet delivered
        self._lock = RLock()  # a kernel may run cells and widgets' callbacks on different threads

    def request(self, work: Callable[[], _Answer]) -> None:
        """This stops any request before it."""
        self.cancel()
        job = self._job = _Job(work)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self.flush()
        else:
            loop.call_later(DEBOUNCE_S, self._start, job, loop)

    def cancel(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.stop.set()

    def flush(self) -> None:
        """Wait for the newest request and deliver it. An interrupt stops it."""
        with self._lock:  # a delivery on another thread ends first
            job = self._job
        if job is not None:
            try:
                wait([self._started(job)])
            except KeyboardInterrupt:
                job.stop.set()
                wait([self._started(job)])
                self._finish(job)
                raise
            self._finish(job)

    def _started(self, job: _Job[_Answer]) -> Future[_Answer]:
        with self._lock:
            job.future = job.future or self._worker.submit(run_until, job.stop, job.work)
            return job.future

    def _start(self, job: _Job[_Answer], loop: asyncio.AbstractEventLoop) -> None:
        if job is self._job:
            self._started(job).add_done_callback(lambda _future: loop.call_soon_threadsafe(self._finish, job))

    def _finish(self, job: _Job[_Answer]) -> None:
        with self._lock:
            if job is self._job:
                self._job = None
                self._deliver(self._started(job))
