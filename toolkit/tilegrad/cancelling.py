"""Lets one thread stop the work of another. Long loops ask `stop_if_cancelled` between their turns."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from threading import Event
from typing import TypeVar

_Answer = TypeVar("_Answer")
_SIGNAL: ContextVar[Event | None] = ContextVar("signal", default=None)


class Cancelled(BaseException):
    """Like an interrupt, it passes through the handlers of ordinary errors."""


def run_until(signal: Event, work: Callable[[], _Answer]) -> _Answer:
    """Do `work`, which raises `Cancelled` soon after `signal` is set."""
    context = copy_context()
    context.run(_SIGNAL.set, signal)
    context.run(stop_if_cancelled)
    return context.run(work)


def stop_if_cancelled() -> None:
    if (signal := _SIGNAL.get()) is not None and signal.is_set():
        raise Cancelled
