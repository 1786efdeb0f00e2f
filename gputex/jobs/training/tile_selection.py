"""Match the tiles of files to the entries that label them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gputex.errors import InputError
from gputex.io.entries import EntryList
from gputex.io.sources import LabeledFiles
from gputex.jobs.reading.tiling import TilingOptions

_MAX_INFERRED_OVERLAP = 8  # tiles per side that contain one pixel


class TileSelection:
    """The `entries` to read with `tiling`. A file with labeled positions is read only once."""

    def __init__(
        self, files: LabeledFiles, tiling: TilingOptions, is_size_inferred: bool = False
    ) -> None:
        """`is_size_inferred` is true if `tiling.pixel_size` is the median of `files`."""
        self.files, self.entries, self.tiling = files, files.entries, tiling
        self._entry_indices: dict[tuple[int, ...], int] = {}
        if "row" in files.positions:
            self.tiling = _fit_tiling(tiling, files, is_size_inferred)
        if not files.positions:
            return
        readers = dict(zip(files.paths, files.entries.readers, strict=True))
        self.entries = EntryList(list(readers), list(readers.values()))
        file_indices = {path: index for index, path in enumerate(readers)}
        keys = zip(
            map(file_indices.__getitem__, files.paths), *files.positions.values(), strict=True
        )
        for entry_index, key in enumerate(keys):
            first_index = self._entry_indices.setdefault(key, entry_index)
            if files.labels[first_index] != files.labels[entry_index]:
                raise InputError(
                    f"{self._describe_entry(entry_index)} has the labels "
                    f"{files.labels[first_index]!r} and {files.labels[entry_index]!r}. Keep one."
                )

    def find_entries(
        self, file_indices: np.ndarray, positions: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """Return the index into `files` of each tile, or -1 if no entry labels the tile."""
        if not self.files.positions:
            return file_indices
        columns = (file_indices, *(positions[name] for name in self.files.positions))
        keys = zip(*(column.tolist() for column in columns), strict=True)
        return np.array([self._entry_indices.get(key, -1) for key in keys], np.int64)

    def check_all_found(self, entry_indices: np.ndarray) -> None:
        """Raise `InputError` if a labeled position is not among the tiles that were read."""
        expected_indices = np.array(list(self._entry_indices.values()), np.int64)
        if len(missing_indices := np.setdiff1d(expected_indices, entry_indices)):
            raise InputError(
                f"{self._describe_entry(missing_indices[0])} is not a tile of that file. Correct "
                "the manifest, or pass the --tile, --stride, --level and --pixel-size that "
                "classify used."
            )

    def _describe_entry(self, entry_index: int) -> str:
        position = (
            f"{name} {values[entry_index]}" for name, values in self.files.positions.items()
        )
        return f"{self.files.paths[entry_index]} at {', '.join(position)}"


def _fit_tiling(
    tiling: TilingOptions, files: LabeledFiles, is_size_inferred: bool
) -> TilingOptions:
    """Return `tiling`, by default with the largest stride whose grid contains the positions."""
    if (tile_size := tiling.tile) is None:
        raise InputError(
            "The manifest selects tiles by row and col, but does not record their size. Pass the "
            "--tile that classify used."
        )
    grid_spacing = math.gcd(*files.positions["row"], *files.positions["col"])
    inner_spacing = math.gcd(*_iter_inner_coordinates(files)) or grid_spacing
    tiling = replace(tiling, cover_edges=inner_spacing != grid_spacing)
    if tiling.stride is not None or not grid_spacing:
        return tiling
    # A model enlarges its input by a factor of at most 2.
    may_be_resampled = is_size_inferred and 2 * inner_spacing >= tile_size
    if may_be_resampled and tile_size not in (grid_spacing, inner_spacing):
        raise InputError(
            f"The tiles of the manifest are {inner_spacing} pixels apart, but --tile is "
            f"{tile_size}. If classify resampled its input, pass the --pixel-size of its model; "
            f"otherwise pass --stride {inner_spacing}."
        )
    for stride in (grid_spacing, inner_spacing):
        # The coordinates are in level-0 pixels, and each file may have another scale.
        stride = math.gcd(stride, tile_size) if tiling.pixel_size else stride
        if stride * _MAX_INFERRED_OVERLAP >= tile_size:
            return replace(tiling, stride=stride)
    if tiling.pixel_size:
        return tiling
    raise InputError(
        f"The row and col values of the manifest are on a grid of only {grid_spacing} pixels. "
        f"Check them, or pass --stride {grid_spacing}, which reads every tile on that grid."
    )


def _iter_inner_coordinates(files: LabeledFiles) -> Iterator[int]:
    """Omit the largest row and col of each file, which may be those of `--cover-edges`."""
    for name in ("row", "col"):
        pairs = sorted(set(zip(files.paths, files.positions[name], strict=True)))
        for (path, coordinate), (next_path, _) in pairwise(pairs):
            if path == next_path:
                yield coordinate
