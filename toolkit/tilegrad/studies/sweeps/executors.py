"""Runs jobs on the user's executor or Dask cluster."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from typing import Any

from tilegrad.errors import TilegradError
from tilegrad.studies.sweeps.jobs import Finished, Job, Outcome, failed

_MOST_IN_FLIGHT = 1024


def as_executor(executor: Any) -> Executor:
    if isinstance(executor, Executor):
        return executor
    if hasattr(executor, "get_executor"):  # a Dask client
        found: Executor = executor.get_executor(pure=False)
        return found
    raise TilegradError(
        f"executor= takes a dask.distributed.Client or a concurrent.futures.Executor, not {executor!r}. "
        "Leave it out for local processes, whose number is processes=."
    )


def on_executor(jobs: Iterator[Job], executor: Executor) -> Generator[Finished, None, None]:
    """Jobs are made only as they are needed. Once the executor breaks, no more are taken."""
    running: dict[Future[Outcome], Job] = {}

    def drain(timeout: float | None) -> Iterator[Finished]:
        for future in wait(running, timeout, FIRST_COMPLETED).done:
            yield _finished(running.pop(future), future)

    try:
        for job in jobs:
            try:
                running[executor.submit(_run, job)] = job
            except BrokenExecutor:
                break
            yield from drain(None if len(running) >= _MOST_IN_FLIGHT else 0)
        while running:
            yield from drain(None)
    finally:
        for future in running:
            future.cancel()


def _run(job: Job) -> Outcome:
    return job()


def _finished(job: Job, future: Future[Outcome]) -> Finished:
    if future.cancelled():
        return Finished(job, {"error": "The point was cancelled."}, is_final=False)
    if (error := future.exception()) is not None:
        return Finished(job, failed(f"{type(error).__name__}: {error}"), is_final=False)
    return Finished(job, future.result())
