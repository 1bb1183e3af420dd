"""Limiting BLAS to one thread, and exiting while a worker thread is still computing.

Floating-point rounding depends on the number of BLAS threads, so results would otherwise differ
between machines. The matrix products are also too small to gain from more threads.
"""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController

from .errors import InputError

# The name of each daemon thread that runs computations.
WORKER_THREAD_NAME = "peerfit work"
WORKER_JOIN_TIMEOUT_SECONDS = 0.5

FAILURE_EXIT_STATUS = 1
INPUT_ERROR_EXIT_STATUS = 2
INTERRUPT_EXIT_STATUS = 130


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the thread pools of the currently loaded native libraries to one thread."""
    with _get_threadpool_controller("scipy.linalg" in sys.modules).limit(limits=1):
        yield


@lru_cache(maxsize=1)
def _get_threadpool_controller(_is_scipy_loaded: bool) -> ThreadpoolController:
    """Return a cached controller of the loaded native libraries' thread pools.

    `_is_scipy_loaded` is only a cache key: SciPy loads a separate BLAS, which an earlier
    controller does not cover.
    """
    return ThreadpoolController()


@contextmanager
def skip_worker_join_on_error() -> Iterator[None]:
    """If the block raises, let the process exit without waiting for busy worker threads.

    The exit status is the one that corresponds to the exception.
    """
    try:
        yield
    except BaseException as error:
        atexit.register(_exit_if_worker_is_busy, _get_exit_status(error))
        raise


def _get_exit_status(error: BaseException) -> Any:
    match error:
        case SystemExit():
            return error.code
        case InputError():
            return INPUT_ERROR_EXIT_STATUS
        case KeyboardInterrupt():
            return INTERRUPT_EXIT_STATUS
    return FAILURE_EXIT_STATUS


def _exit_if_worker_is_busy(exit_status: Any) -> None:
    """Exit immediately with `exit_status` if a worker thread is still running.

    A normal exit would hang, because OpenBLAS cannot shut down while a thread is using it.
    """
    for thread in threading.enumerate():
        if thread.name == WORKER_THREAD_NAME:
            thread.join(WORKER_JOIN_TIMEOUT_SECONDS)
            if thread.is_alive():
                sys.stdout.flush()
                os._exit(exit_status)
