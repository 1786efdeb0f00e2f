"""Run the tasks of a job on a Dask cluster."""

import logging
import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from time import monotonic
from typing import Any

from gputex import __version__
from gputex.config import config_context
from gputex.errors import BackendError, InputError
from gputex.jobs.reading.tasks import Task, TaskResult
from gputex.jobs.workers.scheduler import PendingResult, WorkerCrashError

_CONNECT_TIMEOUT_SECONDS, _WORKER_TIMEOUT_SECONDS, _POLL_INTERVAL_SECONDS = 10, 60, 5


class DaskCluster:
    """A worker pool whose task results contain rows. Dask reruns the tasks of a failed worker."""

    def __init__(
        self, client: Any, run_task: Callable[[Task], TaskResult], backend: str | None
    ) -> None:
        self._client, self._backend = client, backend
        self._last_poll_time, self._worker_count = -math.inf, 1
        # A task rather than scattered data, which would be lost with its workers.
        self._run_task = client.submit(pickle.loads, pickle.dumps(run_task), pure=False)

    def get_worker_count(self) -> int:
        if monotonic() > self._last_poll_time + _POLL_INTERVAL_SECONDS:
            self._worker_count = max(1, sum(self._client.nthreads().values()))
            self._last_poll_time = monotonic()
        return self._worker_count

    def submit_task(self, task: Task) -> PendingResult:
        from distributed import KilledWorker

        future = self._client.submit(
            _run_wrapped_task, self._run_task, _TaskWrapper(task), self._backend, pure=False
        )

        def wait_for_result() -> TaskResult:
            while True:
                try:
                    return future.result(_POLL_INTERVAL_SECONDS)
                except KilledWorker:
                    raise WorkerCrashError from None
                except TimeoutError:
                    if future.status == "error":  # raised by the task, not by the wait
                        raise
                    _wait_for_worker(self._client)

        return wait_for_result


class _TaskWrapper:
    """Opaque wrapper that prevents Dask from searching the paths of a task for its keys."""

    def __init__(self, task: Task) -> None:
        self.task = task


def _run_wrapped_task(
    run_task: Callable[[Task], TaskResult], wrapper: _TaskWrapper, backend: str | None
) -> TaskResult:
    with config_context(backend=backend, threads=1):
        return run_task(wrapper.task)


@contextmanager
def connect_to_cluster(address: str, shared_path: str | None) -> Iterator[Any]:
    """Yield a client whose workers have this gputex version and can access `shared_path`."""
    if not find_spec("distributed"):
        raise InputError("--scheduler requires Dask. Install gputex with its 'dask' extra.")
    from concurrent.futures import CancelledError

    from distributed import Client

    with _disable_logging():
        try:
            client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot connect to a Dask scheduler at {address} ({error}). "
                "Start one with: dask scheduler"
            ) from None
        with client:
            try:
                _check_workers(client, shared_path)
                yield client
            except (CancelledError, OSError) as error:
                if getattr(error, "errno", None):  # a file system error; Dask errors have no errno
                    raise
                raise BackendError(
                    f"Lost the connection to the scheduler at {address}. Restart the scheduler."
                ) from None


@contextmanager
def _disable_logging() -> Iterator[None]:
    """Disable logging, because Dask logs a traceback for each exception that it also raises."""
    previous_level = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(previous_level)


def _wait_for_worker(client: Any) -> None:
    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise BackendError(
            f"The cluster has had no workers for {_WORKER_TIMEOUT_SECONDS} s. "
            f"Start one with: dask worker {client.scheduler.address}"
        ) from None


def _check_workers(client: Any, shared_path: str | None) -> None:
    # A nested function is pickled by value, so it runs on workers without gputex.
    def inspect_worker(path: str | None) -> tuple[str | None, bool]:
        import importlib.util
        import os

        module = importlib.util.find_spec("gputex") and importlib.import_module("gputex")
        return getattr(module, "__version__", None), path is None or os.path.exists(path)

    _wait_for_worker(client)
    for worker, (version, path_exists) in client.run(inspect_worker, shared_path).items():
        if version != __version__:
            raise InputError(
                f"The worker {worker} does not have gputex {__version__}. Install it there."
            )
        if not path_exists:
            raise InputError(
                f"The worker {worker} cannot access {shared_path}. Mount it at that path."
            )
