"""Calls a function with little memory and time, so that a missing limit fails a test and harms nothing."""

import multiprocessing
import os
import resource
import signal
import traceback
import warnings
from pathlib import Path

import pytest

from tilegrad import TilegradError, TilegradWarning

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "tilegrad.analysis", "tilegrad.studies.sweeps"])


def capped(function, *arguments, seconds=10, mebibytes=1024, **keywords):
    """Give what `function` returns, or raise its `TilegradError`. Any other end fails the test.

    `function` is defined at the top of a module. `seconds` are CPU seconds, which a busy machine does not stretch, and
    `mebibytes` are on top of what the imports take.
    """
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_call, args=(sender, function, arguments, keywords, seconds, mebibytes))
    process.start()
    sender.close()
    try:
        if not receiver.poll(10 * seconds + 30):
            pytest.fail(f"{function.__name__} blocked")
        kind, value = receiver.recv()
    except EOFError:
        process.join()
        cause = f"used more than {seconds} s" if process.exitcode == -signal.SIGXCPU else f"died ({process.exitcode})"
        pytest.fail(f"{function.__name__} {cause}")
    finally:
        process.kill()
        process.join()
        receiver.close()
    if kind == "refused":
        raise TilegradError(value)
    if kind == "crashed":
        pytest.fail(value, pytrace=False)
    return value


def _call(sender, function, arguments, keywords, seconds, mebibytes):
    statistics = Path("/proc/self/statm")
    if statistics.exists():  # only Linux enforces a cap on memory
        data_bytes = int(statistics.read_text().split()[5]) * os.sysconf("SC_PAGE_SIZE") + (mebibytes << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes, data_bytes))
    usage = resource.getrusage(resource.RUSAGE_SELF)
    last_second = int(usage.ru_utime + usage.ru_stime) + 1 + seconds
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (last_second, last_second + 1))
    warnings.simplefilter("ignore", TilegradWarning)
    try:
        sender.send(("returned", function(*arguments, **keywords)))
    except TilegradError as error:
        # A refusal that came from running out of memory is the cap at work, not a limit.
        exhausted = isinstance(error.__cause__ or error.__context__, MemoryError)
        sender.send(("crashed", traceback.format_exc()) if exhausted else ("refused", str(error)))
    except BaseException:
        sender.send(("crashed", traceback.format_exc()))
