"""The processes that decode the files of a job into shared memory."""

import multiprocessing
import os
import queue
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.heap import Arena
from typing import Any

import cv2
import numpy as np

from gputex.io.shared_memory import (
    Region,
    RegionWriter,
    RingAllocator,
    create_arena,
    deserialize_from_region,
)
from gputex.jobs.reading.page_cache import PageCache
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tasks import Task, TaskResult
from gputex.jobs.workers.scheduler import PendingResult, WorkerCrashError


@dataclass
class _Request:
    message: tuple[TaskReader, Task, Region]
    memory: np.ndarray | None  # keeps the region allocated while a worker may write to it
    result: TaskResult | Exception | None = None


class DecodeProcessPool:
    """A worker pool whose task results contain batches. `close` terminates the processes.

    It starts no thread: results are received while the caller waits for one.
    """

    def __init__(
        self, task_reader: TaskReader, worker_count: int, arena_bytes: int, ring_bytes: int
    ) -> None:
        self.task_reader = task_reader
        self._arena = create_arena(arena_bytes)
        self.allocator = RingAllocator(self._arena, ring_bytes)
        self._workers = [_Worker(self._arena) for _ in range(worker_count)]

    def get_worker_count(self) -> int:
        return len(self._workers)

    def submit_task(self, task: Task) -> PendingResult:
        if task.is_mapped:
            return lambda: self.task_reader.read_task(task)
        region, memory = self.allocator.allocate(task.byte_count)
        request = _Request((self.task_reader, task, region), memory)
        min(self._workers, key=lambda worker: len(worker.requests)).send(request)

        def wait_for_result() -> TaskResult:
            while request.result is None:
                self._receive_results()
            if isinstance(request.result, Exception):
                raise request.result
            return request.result

        return wait_for_result

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.join()
            worker.pipe.close()

    def _receive_results(self) -> None:
        busy_workers = {worker.pipe: worker for worker in self._workers if worker.requests}
        for pipe in connection.wait(list(busy_workers)):
            worker = busy_workers[pipe]  # type: ignore[index]
            request = worker.requests.popleft()
            try:
                content, regions = worker.pipe.recv()
            except (EOFError, OSError):
                request.result = WorkerCrashError()
                self._replace_worker(worker)
            else:
                assert request.memory is not None
                request.result = deserialize_from_region(content, regions, request.memory)
            request.memory = None

    def _replace_worker(self, worker: "_Worker") -> None:
        worker.process.kill()
        worker.process.join()
        worker.pipe.close()
        self._workers[self._workers.index(worker)] = replacement = _Worker(self._arena)
        for request in worker.requests:
            replacement.send(request)


class _Worker:
    def __init__(self, arena: Arena) -> None:
        # A forked copy of a process with threads or a CUDA context is not safe.
        context = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=_serve_tasks, args=(child_pipe, arena), daemon=True)
        self.requests: deque[_Request] = deque()
        with child_pipe, _prepare_child_environment():
            self.process.start()

    def send(self, request: _Request) -> None:
        self.requests.append(request)
        with suppress(OSError):  # a dead worker is detected when its result is received
            self.pipe.send(request.message)


@contextmanager
def _prepare_child_environment() -> Iterator[None]:
    """Keep OpenBLAS from starting a thread per core in each worker, which never calls it."""
    variable_name = "OPENBLAS_NUM_THREADS"
    is_unset = variable_name not in os.environ
    os.environ.setdefault(variable_name, "1")
    try:
        yield
    finally:
        if is_unset:
            del os.environ[variable_name]


def _serve_tasks(pipe: Any, arena: Arena) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process stops the job
    cv2.setNumThreads(1)
    # Decoders write to stderr without naming the file; the error rows name it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive_tasks, args=(pipe, messages), daemon=True).start()
    memory, page_cache = memoryview(arena.buffer), PageCache()
    while True:
        task_reader, task, region = messages.get()
        writer = RegionWriter(memory[region.start : region.end])
        result: TaskResult | Exception
        try:
            result = task_reader.read_into_shared_memory(task, writer, page_cache)
        except Exception as error:
            result = error
        pipe.send(writer.serialize(result))
        del result


def _receive_tasks(pipe: Any, messages: "queue.SimpleQueue[Any]") -> None:
    """Receive while decoding, so that a send never blocks; exit when the main process does."""
    try:
        while True:
            messages.put(pipe.recv())
    finally:
        os._exit(1)
