"""A single image file as an input source."""

from collections.abc import Iterator
from hashlib import blake2b

from gputex.io.entries import EntryList, EntryReader, LocalFileReader, UrlReader, stat_files
from gputex.io.formats import LISTED_SUFFIXES
from gputex.io.formats.dependencies import list_dependencies
from gputex.io.sources.base import EntryRun, NoLabelsError
from gputex.io.storage import Url

_READER = LocalFileReader()


class ImageFileSource:
    def __init__(self, path: str) -> None:
        self._path = path

    def list_entries(self, needs_labels: bool) -> Iterator[EntryRun]:
        if needs_labels:
            raise NoLabelsError(
                f"{self._path} is a single image. Pass a directory of class subdirectories or a "
                "CSV manifest with the columns path and label. To train on a scene, set --labels."
            )
        yield EntryRun(EntryList.from_names([self._path], self._create_reader()))

    def _create_reader(self) -> EntryReader:
        if isinstance(self._path, Url):
            return UrlReader.from_url(self._path)
        if self._path.lower().endswith(LISTED_SUFFIXES):  # these formats refer to no other files
            return _READER
        if not (dependencies := list_dependencies(self._path)):
            return _READER
        digest = blake2b(stat_files(dependencies), digest_size=16).digest()
        return LocalFileReader(dependency_digest=digest)
