"""A Parquet file with an image column as an input source."""

from collections.abc import Iterator

import pyarrow as pa

from gputex.io.containers import parquet
from gputex.io.containers.base import LABEL_NAMES, Container, NoImagesError
from gputex.io.entries import EntryList
from gputex.io.sources.base import EntryRun, SourceOptions
from gputex.io.sources.conventions import select_images
from gputex.validation import validate_choice


def has_image_column(path: str) -> bool:
    """Return whether `path` is a valid Parquet file with images, as opposed to a manifest."""
    with Container(path, b"").open() as file:
        try:
            return bool(parquet.list_image_columns(parquet.open_parquet(file).schema_arrow))
        except (pa.ArrowException, OSError):
            return False


class ParquetSource:
    def __init__(self, container: Container, options: SourceOptions) -> None:
        self._container, self._options = container, options

    def list_entries(self, needs_labels: bool) -> Iterator[EntryRun]:
        path = self._container.path
        with self._container.open() as stream:
            file = parquet.open_parquet(stream)
            schema, row_count = file.schema_arrow, file.metadata.num_rows
            if not (row_count and (names := parquet.list_image_columns(schema))):
                raise NoImagesError(
                    f"{path} has no images. Store the content of an image file in each row of a "
                    "binary column, or pass the image files."
                )
            column_name = select_images(path, names, self._options.dataset_name)
            columns = parquet.read_scalar_columns(file) if needs_labels else {}
        runs = parquet.ParquetReader(self._container, column_name).list_rows(path, row_count)
        if not needs_labels:
            yield from map(EntryRun, runs)
            return
        metadata = {name.lower(): column for name, column in columns.items()}
        label_names = [*LABEL_NAMES]
        if self._options.labels:
            label_names = [validate_choice("--labels", self._options.labels.lower(), metadata)]
        elif len(class_columns := parquet.read_class_names(schema)) == 1:
            label_names += map(str.lower, class_columns)
        labels = next((metadata[name] for name in label_names if name in metadata), [])
        yield EntryRun(EntryList.concatenate(runs), labels, metadata=metadata)
