"""An entry list in a temporary file, so that memory does not grow with the number of members."""

import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from gputex.io.entries import EntryList

_ENTRIES_PER_PAGE, _CACHED_PAGE_COUNT = 512, 64


class SpilledEntryList(EntryList):
    """An `EntryList` whose `names` and `readers` are read-only sequences, stored in pages."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        self._page_starts = array("q", [0])
        weakref.finalize(self._page_starts, self._file.close)  # a column may outlive this list
        columns: Any = [_SpilledColumn(self._file, self._page_starts) for _ in range(2)]
        self._columns, (self.names, self.readers) = columns, columns

    def extend(self, entries: EntryList) -> None:
        for start in range(0, len(entries), _ENTRIES_PER_PAGE):
            page = entries.select(slice(start, start + _ENTRIES_PER_PAGE))
            for column, items in zip(self._columns, (page.names, page.readers), strict=True):
                column.append_page(items)
            self._page_starts.append(self._page_starts[-1] + len(page))


class _SpilledColumn(Sequence):
    def __init__(self, file: Any, page_starts: Sequence[int]) -> None:
        self._file, self._page_starts = file, page_starts
        self._offsets, self._sizes = array("q"), array("q")
        self._read_page = lru_cache(_CACHED_PAGE_COUNT)(
            partial(_read_page, file, self._offsets, self._sizes)
        )

    def append_page(self, items: list[Any]) -> None:
        self._offsets.append(self._file.tell())
        self._sizes.append(self._file.write(pickle.dumps(items, pickle.HIGHEST_PROTOCOL)))
        self._file.flush()

    def __len__(self) -> int:
        return self._page_starts[-1]

    def __iter__(self) -> Iterator[Any]:
        for page_index in range(len(self._offsets)):
            yield from self._read_page(page_index)

    def __getitem__(self, index: Any) -> Any:
        indices: Any = range(len(self))[index]
        if isinstance(indices, int):
            return self[indices : indices + 1][0]
        if indices.step != 1:
            return [self[item_index] for item_index in indices]
        items: list[Any] = []
        while len(items) < len(indices):
            start = indices.start + len(items)
            page_index = bisect(self._page_starts, start) - 1
            page_start = self._page_starts[page_index]
            items += self._read_page(page_index)[start - page_start : indices.stop - page_start]
        return items


def _read_page(file: Any, offsets: Sequence[int], sizes: Sequence[int], index: int) -> list[Any]:
    return pickle.loads(os.pread(file.fileno(), sizes[index], offsets[index]))
