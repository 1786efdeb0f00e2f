"""Bounding box search for both backends: a hash table of labels, updated once per pixel run.

One pass finds every box, regardless of the sparsity and magnitude of the label values.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any

HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # Fibonacci hashing
_PIXELS_PER_SLOT = 256  # determines the initial table size


def find_boxes_by_hashing(xp: Any, labels: Array, hash_runs: Callable[..., None]) -> Array:
    """Return the result of `BoxKernels.find_boxes`.

    For each label, `hash_runs` stores the maxima of -z, -y, -x, z, y and x, and the pixel count. It
    also counts the used slots, and may return early if the load factor exceeds 1/2.
    """
    slot_count = 1 << max(10, (labels.size // _PIXELS_PER_SLOT).bit_length())
    while True:
        keys, pixel_counts, used_slot_count = (
            xp.zeros(size, np.uint64) for size in (slot_count, slot_count, 1)
        )
        extents = xp.full((slot_count, 6), np.iinfo(np.int32).min, np.int32)
        hash_runs(labels, keys, extents, pixel_counts, used_slot_count)
        if 2 * int(used_slot_count[0]) <= slot_count:
            break
        slot_count *= 8
    used_slots = xp.flatnonzero(keys)
    bounds = extents[used_slots].astype(np.int64)
    trailing_columns = [
        column[used_slots].view(np.int64)[:, None] for column in (keys, pixel_counts)
    ]
    return xp.concatenate(
        [-bounds[:, :3], bounds[:, :3] + bounds[:, 3:] + 1, *trailing_columns], axis=1
    )
