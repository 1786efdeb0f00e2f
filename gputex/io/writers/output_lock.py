"""Exclusive access to the outputs of a job, from its first check to its last write."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gputex.errors import InputError
from gputex.io.writers.atomic import TEMPORARY_SUFFIX, check_output_path, get_hidden_prefix


@contextmanager
def lock_outputs(*paths: Path | None) -> Iterator[None]:
    """Lock `paths`, except None, and delete the temporary files that killed jobs left for them."""
    paths_by_real_path: dict[str, Path] = {}
    with ExitStack() as locks:
        for path in filter(None, paths):
            check_output_path(path)
            real_path = os.path.realpath(path)
            if real_path in paths_by_real_path:
                raise InputError(
                    f"The outputs {paths_by_real_path[real_path]} and {path} are the same file. "
                    "Choose another path for one of them."
                )
            paths_by_real_path[real_path] = path
            directory, prefix = Path(real_path).parent, get_hidden_prefix(Path(real_path))
            locks.enter_context(hold_lock(directory / f"{prefix}.lock", path))
            for temporary_path in directory.glob(f"{prefix}.*{TEMPORARY_SUFFIX}"):
                temporary_path.unlink(missing_ok=True)
        yield


@contextmanager
def hold_lock(lock_path: Path, output: Path) -> Iterator[None]:
    """Hold `lock_path`, then delete it. Raise `InputError` if another job holds it."""
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another job is writing {output}. Wait for it, or choose another output path."
        ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                lock_path.unlink()
