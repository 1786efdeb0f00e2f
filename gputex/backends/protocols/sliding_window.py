"""Sliding window types and lookup tables that both backends use.

Every running sum is an integer, so no rounding error accumulates, and a map does not depend on its
partition into blocks.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gputex.backends.protocols.laws_statistics import LawsStatistic
from gputex.backends.protocols.pair_config import LINEAR_SUMS, FeaturePlan

MAX_WINDOW = 255
MAX_WINDOW_PAIRS = 2**20  # per table
INVALID_LEVEL = 1024
"""The level of an invalid or out-of-bounds pixel. It exceeds the sum of any two valid levels."""
WEIGHT_BITS, LOG_BITS = 20, 32
"""The fractional bit counts of fixed-point weights and logarithms."""
COUNT_BITS, COARSE_BITS = 20, 24
"""Bit shifts in the running sums of Laws' responses; see kernels/laws/window_laws.cu."""

_LAWS_WORD_COUNTS = {
    LawsStatistic.MEAN_ABS: 1,
    LawsStatistic.MEAN: 2,
    LawsStatistic.STD: 3,
    LawsStatistic.SKEWNESS: 4,
    LawsStatistic.KURTOSIS: 6,
}


class WindowGrid(NamedTuple):
    """A regular grid of windows over planes. Windows are clipped at the plane border."""

    height: int
    width: int
    step: int
    top: int  # of the first window
    left: int
    row_count: int
    column_count: int

    @property
    def span(self) -> tuple[int, int]:
        """The height and width of the bounding box of all windows."""
        height = (self.row_count - 1) * self.step + self.height
        width = (self.column_count - 1) * self.step + self.width
        return height, width

    def get_starts(self, xp: Any, axis: int) -> Any:
        """Return the start coordinate of each window row (`axis` 0) or window column (`axis` 1)."""
        start, count = (self.left, self.column_count) if axis else (self.top, self.row_count)
        return start + self.step * xp.arange(count)


class PackedTerms(NamedTuple):
    """Lookup tables of a pair's contribution to the linear sums, as bit fields of 64-bit words."""

    words: np.ndarray  # (words, 2 * levels) uint64; the last column is for invalid pairs
    sum_word_count: int  # the number of leading words indexed by a + b; the rest use |a - b|
    fields: np.ndarray  # (word, shift, bits) of the pair count, then of each of LINEAR_SUMS


def count_max_pairs(plan: FeaturePlan, height: int, width: int) -> int:
    """Return the maximum pair count of one table for a `height` x `width` window."""
    box_shapes = np.maximum((height, width) - np.abs(plan.pairs.offsets), 0)
    return int(box_shapes.prod(axis=1).reshape(plan.pairs.table_count, -1).sum(axis=1).max())


@lru_cache(maxsize=64)
def pack_terms(plan: FeaturePlan, height: int, width: int) -> PackedTerms:
    level_count, max_pair_count = plan.pairs.level_count, count_max_pairs(plan, height, width)
    # (field index, weights) of the pair count and of the required sums, by `is_indexed_by_sum`.
    terms: dict[bool, list[tuple[int, np.ndarray]]] = {
        True: [(0, np.ones(2 * level_count - 1))],
        False: [],
    }
    for index, (flag, spec) in enumerate(LINEAR_SUMS.items(), start=1):
        if flag in plan.computed_sums:
            scale = 2**WEIGHT_BITS if spec.is_fractional else 1
            terms[spec.is_indexed_by_sum].append(
                (index, np.rint(spec.compute_weights(level_count) * scale))
            )

    fields = np.zeros((1 + len(LINEAR_SUMS), 3), np.int64)
    words: list[np.ndarray] = []
    for is_indexed_by_sum in (True, False):
        shift = 64  # terms indexed by a + b and by |a - b| use separate words
        for index, weights in terms[is_indexed_by_sum]:
            bit_count = (int(weights.max()) * max_pair_count).bit_length()
            if shift + bit_count > 64:
                words.append(np.zeros(2 * level_count, np.uint64))
                shift = 0
            words[-1][: len(weights)] += weights.astype(np.uint64) << np.uint64(shift)
            fields[index] = len(words) - 1, shift, bit_count
            shift += bit_count
        if is_indexed_by_sum:
            sum_word_count = len(words)
    return PackedTerms(np.stack(words), sum_word_count, fields)


def create_n_log_n_table(max_count: int) -> np.ndarray:
    """Return int64 n * log2(n) with LOG_BITS fractional bits, for n from 0 to `max_count`."""
    counts = np.arange(max_count + 1)
    return np.rint(counts * np.log2(counts.clip(1)) * 2.0**LOG_BITS).astype(np.int64)


def count_laws_words(statistics: tuple[int, ...]) -> int:
    """Return the number of running sums that `statistics`, values of LawsStatistic, require."""
    return max(_LAWS_WORD_COUNTS[LawsStatistic(index)] for index in statistics)
