"""Work partitioning and shared-memory layout of the pair kernels.

Macros depend on the pairs, the features and the counting strategy, but not on the plane size.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gputex.arithmetic import divide_up
from gputex.backends.base import QuantizedPlanes
from gputex.backends.cuda.compiler import format_initializer_list, upload_constant
from gputex.backends.cuda.kernel_constants import PAIR_GROUP_SIZE, format_feature_list
from gputex.backends.protocols.pair_config import FeaturePlan, PairConfig

MAX_SHARED_MATRIX_LEVELS = 64

_GROUP_BYTES = 2 * PAIR_GROUP_SIZE
_MAX_TILE_HEIGHT, _MAX_TILE_WIDTH = 64, 16  # in rows, and in groups
_MAX_HALO = 16
_LOW_OCCUPANCY_BYTES = 32 << 10
_MAX_TABLE_BYTES = 29 << 10  # per pass; a larger value would reduce occupancy


def create_feature_macros(plan: FeaturePlan) -> tuple[tuple[str, Any], ...]:
    """Return the macros of kernels/haralick/pair_statistics.cuh for `plan`."""
    outputs = [2 * plan.features.index(name) + is_range for name, is_range in plan.outputs]
    return (
        ("FEATURE_LIST", format_feature_list(plan.features)),
        ("REQUIRED_SUMS", f"{plan.required_sums.value}ull"),
        ("DIRECTION_COUNT", plan.tables_per_output),
        ("OUTPUT_LIST", ",".join(map(str, outputs))),
    )


class _SharedTiling(NamedTuple):
    """The partition of a plane into shared-memory tiles, in the order of the kernel arguments."""

    height: int
    width: int  # in groups
    tiles_per_row: int
    tile_count: int


@dataclass(frozen=True)
class PairLayout:
    """The tables that a block counts in shared memory, for planes of one size."""

    pairs: PairConfig
    row_count: int
    column_count: int
    available_bytes: int  # of shared memory, for the tables and the tile
    requires_matrix: bool
    has_sums: bool
    has_differences: bool
    has_matrix: bool

    @cached_property
    def uses_shared_tile(self) -> bool:
        fits_halo = all(abs(step) <= _MAX_HALO for offset in self.pairs.offsets for step in offset)
        has_tables = self.has_sums or self.has_differences or self.has_matrix
        # A shared tile requires compile-time offsets.
        return fits_halo and has_tables and not self.pairs.is_3d

    @cached_property
    def halo(self) -> tuple[int, int, int]:
        """The halo's rows above, rows below, and groups per side."""
        row_offsets, column_offsets = zip((0, 0), *self.pairs.offsets, strict=True)
        return (
            -min(row_offsets),
            max(row_offsets),
            divide_up(max(map(abs, column_offsets)), PAIR_GROUP_SIZE),
        )

    @cached_property
    def tiling(self) -> _SharedTiling:
        group_count = divide_up(self.column_count, PAIR_GROUP_SIZE)
        tiles_per_column = divide_up(self.row_count, _MAX_TILE_HEIGHT)
        tiles_per_row = divide_up(group_count, _MAX_TILE_WIDTH)
        return _SharedTiling(
            divide_up(self.row_count, tiles_per_column),
            divide_up(group_count, tiles_per_row),
            tiles_per_row,
            tiles_per_column * tiles_per_row,
        )

    @property
    def block_size(self) -> int:
        """Threads per block: one per 4 groups, or per 2 if shared memory limits occupancy."""
        group_count = self.tiling.height * self.tiling.width
        groups_per_thread = 4 if self.shared_bytes <= _LOW_OCCUPANCY_BYTES else 2
        return max(32, 1 << divide_up(group_count, groups_per_thread).bit_length() - 1)

    @cached_property
    def words_per_table(self) -> int:
        level_count = self.pairs.level_count
        word_count = (6 + self.requires_matrix) * level_count
        if self.has_matrix:
            word_count += (level_count + 1) * (level_count // 2 * 2 + 2)
        return word_count + (8 - word_count) % 32  # avoids bank conflicts between tables

    @cached_property
    def tables_per_pass(self) -> int:
        available_bytes = min(
            _MAX_TABLE_BYTES,
            self.available_bytes - self._compute_tile_bytes(_MAX_TILE_HEIGHT, _MAX_TILE_WIDTH),
        )
        pass_count = divide_up(
            self.pairs.table_count, max(1, available_bytes // (4 * self.words_per_table))
        )
        return divide_up(self.pairs.table_count, pass_count)

    @cached_property
    def shared_bytes(self) -> int:
        tile_bytes = self._compute_tile_bytes(self.tiling.height, self.tiling.width)
        return 4 * self.tables_per_pass * self.words_per_table + tile_bytes

    @cached_property
    def macros(self) -> tuple[tuple[str, Any], ...]:
        top, bottom, group_count = self.halo if self.uses_shared_tile else (0, 0, 0)
        return (
            ("LEVEL_COUNT", self.pairs.level_count),
            ("OFFSET_COUNT", len(self.pairs.offsets)),
            (
                "OFFSET_LIST",
                format_initializer_list(self.pairs.offsets if self.uses_shared_tile else [(0, 0)]),
            ),
            ("OFFSETS_PER_TABLE", self.pairs.offsets_per_table),
            ("TABLES_PER_PASS", self.tables_per_pass),
            ("WORDS_PER_TABLE", self.words_per_table),
            ("REQUIRES_MATRIX", int(self.requires_matrix)),
            ("HAS_SUMS", int(self.has_sums)),
            ("HAS_DIFFERENCES", int(self.has_differences)),
            ("HAS_MATRIX", int(self.has_matrix)),
            ("USES_SHARED_TILE", int(self.uses_shared_tile)),
            ("HALO_TOP", top),
            ("HALO_BOTTOM", bottom),
            ("HALO_GROUP_COUNT", group_count),
        )

    def get_kernel_arguments(self, planes: QuantizedPlanes) -> tuple[Any, ...]:
        """Return the leading arguments of both pair kernels for `planes`."""
        offsets = upload_constant(self.pairs.offsets)
        return (
            planes.pixels,
            planes.valid,
            self.row_count,
            self.column_count,
            planes.scale,
            offsets,
            *self.tiling,
        )

    def get_blocks_per_plane(self, plane_count: int, multiprocessor_count: int) -> int:
        """Return the number of blocks per plane that saturates the device."""
        return min(self.tiling.tile_count, divide_up(8 * multiprocessor_count, plane_count))

    def _compute_tile_bytes(self, height: int, width: int) -> int:
        if not self.uses_shared_tile:
            return 0
        top, bottom, group_count = self.halo
        return (top + height + bottom) * (width + 2 * group_count) * _GROUP_BYTES
