"""The backend and the resource limits of one public call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from gputex.backends import choose_backend
from gputex.backends.base import Backend
from gputex.config import get_config, resolve_thread_count

memory_fraction = ContextVar("memory_fraction", default=1.0)
"""The fraction of `memory_mb` that one call may use. Jobs reduce it for concurrent calls."""


class ExecutionContext(NamedTuple):
    """The settings, resolved once per public call and passed to every thread."""

    backend: Backend
    thread_count: int
    memory_bytes: int

    def get_usable_bytes(self) -> float:
        """Return the minimum of `memory_bytes` and half of the currently free memory."""
        return min(self.memory_bytes, self.backend.get_free_bytes() / 2)


@contextmanager
def open_execution_context(device_array: Any = None) -> Iterator[ExecutionContext]:
    settings = get_config()
    backend = choose_backend(settings["backend"], device_array)
    memory_bytes = settings["memory_mb"] << 20
    with backend.activate():
        try:
            call_bytes = int(memory_bytes * memory_fraction.get())
            yield ExecutionContext(backend, resolve_thread_count(settings["threads"]), call_bytes)
        finally:
            backend.trim_caches(memory_bytes)
