"""Keep a large file open between its partitions."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from gputex.io.rasters import Raster

_MIN_RETAINED_SEGMENT_PIXELS = 1 << 20


class PageCache:
    """Keeps a file open between partitions: parsing a slide takes as long as decoding one."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._resources = ExitStack()
        self._rasters: Sequence[Raster] = ()
        self._last_page: Raster | None = None

    def get_pages(
        self, path: str, open_file: Callable[[ExitStack], Sequence[Raster]]
    ) -> Sequence[Raster]:
        if path != self._path:
            self._path, self._rasters, self._last_page = None, (), None
            self._resources.close()
            self._rasters, self._path = open_file(self._resources), path
        return self._rasters

    def release_page(self, page: Raster) -> None:
        """Free the decoded segments of `page`, unless they are large enough to span partitions."""
        if self._last_page is not None and self._last_page is not page:
            self._last_page.clear_cache()
        self._last_page = page
        if page.segment_shape and math.prod(page.segment_shape) < _MIN_RETAINED_SEGMENT_PIXELS:
            page.clear_cache()
