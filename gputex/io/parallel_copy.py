"""Multithreaded array copies. A single thread cannot saturate the memory bandwidth."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise

import numpy as np

from gputex.io.mapped_files import release_mapped_pages

_MIN_BYTES_PER_THREAD = 4 << 20


def copy_in_parallel(target: np.ndarray, source: np.ndarray, thread_count: int) -> None:
    """Copy `source` into `target`, of the same shape, and release any mapped pages of `source`."""
    slice_count = min(thread_count, target.nbytes // _MIN_BYTES_PER_THREAD)
    if slice_count < 2:
        np.copyto(target, source)
    else:
        axis = next(axis for axis, length in enumerate(target.shape) if length > 1)
        length = target.shape[axis]
        bounds = [length * index // slice_count for index in range(slice_count + 1)]
        first_slice, *remaining_slices = (
            (*[slice(None)] * axis, slice(*limits)) for limits in pairwise(bounds)
        )
        pool = _get_thread_pool(os.getpid())
        futures = [
            pool.submit(np.copyto, target[slices], source[slices]) for slices in remaining_slices
        ]
        try:
            np.copyto(target[first_slice], source[first_slice])
        finally:
            wait(futures)
        for future in futures:
            future.result()
    release_mapped_pages(source)


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of this process. A forked child does not inherit the parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gputex-copy")
