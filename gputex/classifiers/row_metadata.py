"""The optional properties of training rows, other than their features and labels."""

from typing import NamedTuple

import numpy as np


class RowMetadata(NamedTuple):
    """Each field has one value per row, or is None."""

    groups: np.ndarray | None = None
    """The slide or scene. A group may contain several classes, and is held out as a whole."""
    sample_weights: np.ndarray | None = None
    image_ids: np.ndarray | None = None
    """Equal for dependent rows of a class: duplicates, tiles of an image, or adjacent windows."""
    source_rows: np.ndarray | None = None
    """The row of which this row is an augmented copy, or its own index. Copies come last."""

    def select_rows(self, row_indices: np.ndarray | slice) -> "RowMetadata":
        """Return the metadata of `row_indices`. The table must have no augmented copies."""
        return RowMetadata(*(None if values is None else values[row_indices] for values in self))

    def append_copies(self, row_count: int, copied_rows: np.ndarray) -> "RowMetadata":
        """Return the metadata of a table of `row_count` rows, followed by `copied_rows`."""
        source_rows = np.concatenate([np.arange(row_count), copied_rows])
        return self.select_rows(source_rows)._replace(source_rows=source_rows)

    def get_holdout_ids(self) -> np.ndarray | None:
        """Return an ID that is equal for rows that must be held out together, if there are any."""
        if self.groups is not None or self.image_ids is None:
            return self.groups
        is_distinct = len(np.unique(self.image_ids)) == self.count_originals(len(self.image_ids))
        return None if is_distinct else self.image_ids

    def count_originals(self, row_count: int) -> int:
        """Return the number of rows, of `row_count`, that are not augmented copies."""
        return row_count if self.source_rows is None else int(self.source_rows.max()) + 1


NO_METADATA = RowMetadata()
