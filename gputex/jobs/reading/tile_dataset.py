"""`open_dataset`: an input source as a lazy sequence of tiles, for the Python interface."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gputex.errors import InputError
from gputex.inputs.chunked_arrays import LazyTiles
from gputex.io.entries import EntryList
from gputex.io.masked_image import MaskedImage
from gputex.io.sources import LabeledFiles, SourceOptions, list_labeled_files, list_unlabeled_files
from gputex.io.sources.base import NoLabelsError
from gputex.io.sources.conventions import SPLIT_NAMES
from gputex.io.storage import parse_path
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tasks import Task
from gputex.jobs.reading.tiling import TilingOptions
from gputex.validation import validate_choice

_PROBED_TILE_COUNT, _TILES_PER_READ = 16, 256
_LIST_REMEDY = "Pass list(dataset), which loads the images, or use the gputex command."


def open_dataset(
    path: str | os.PathLike[str],
    *,
    split: str | None = None,
    dataset: str | None = None,
    labels: str | os.PathLike[str] | None = None,
    group_column: str | None = None,
    channel_axis: int | None = None,
) -> "TileDataset":
    """Open a data set of tiles without loading its images.

    Parameters
    ----------
    path : str or path-like
        A directory of images, a manifest, a zip, tar, Parquet, HDF5, Zarr or ``.npz`` container,
        or a directory of containers.
    split : {"train", "valid", "test"}, optional
        The split to open. The default is all tiles.
    dataset : str, optional
        The array, column or member suffix with the images, if a container has several.
    labels : str or path-like, optional
        The array, column or file with the labels of a container, if its name is not conventional.
    group_column : str, optional
        The metadata column that defines groups. The default is group, patient, slide or scene.
    channel_axis : int, optional
        Channel axis of a stored array, if it is ambiguous.

    Returns
    -------
    dataset : TileDataset

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from gputex import HistogramClassifier
    >>> noise = np.random.default_rng(0).integers(0, 256, (4, 16, 16), np.uint8)
    >>> with TemporaryDirectory() as directory:
    ...     path = os.path.join(directory, "tiles.npz")
    ...     np.savez(path, x=np.r_[noise[:2], np.sort(noise[2:])], y=list("aabb"))
    ...     tiles = open_dataset(path)
    ...     HistogramClassifier().fit(tiles).score(tiles, tiles.labels)
    1.0
    """
    options = SourceOptions(dataset, None if labels is None else os.fspath(labels))
    path, files = parse_path(path), None
    with suppress(*([NoLabelsError] if labels is None else [])):
        files = list_labeled_files(path, options)
    files = files or list_unlabeled_files(path, options, "unlabeled")._replace(labels=[])
    if files.positions:
        raise InputError(f"{path} selects parts of files. Train on it with the gputex command.")
    if group_column is not None:
        if not files.metadata:
            raise InputError(f"{path} has no metadata columns. Omit group_column.")
        column = validate_choice("group_column", group_column.lower(), files.metadata)
        files = files._replace(groups=files.metadata[column])
    if split is not None:
        if validate_choice("split", split, SPLIT_NAMES) not in (files.splits or ()):
            raise InputError(f"{path} has no {split} split. Omit split, or select another one.")
        files = files.select_split(split)
    tiling = TilingOptions(channel_axis=channel_axis)
    return TileDataset(files, TaskReader(tiling, base_directory=os.getcwd()))


class TileDataset(LazyTiles):
    """A sequence of tiles from :func:`open_dataset`, which are decoded on access.

    Functions and estimators accept it in place of an array, and read one batch at a time. That
    requires tiles of one size without invalid pixels. An integer index returns an image, as a
    masked array if it has invalid pixels. A slice or an array returns a dataset.

    Attributes
    ----------
    labels, groups, splits : (tile_count,) array of str, or None
        The class, group and split of each tile. None if the source has none.
    metadata : dict of str to (tile_count,) array of str
        The columns of the source, by lowercase name.
    paths : list of str
        The file or member of each tile, or ``file[index]`` for a row of a container.
    shape : tuple of int
        (tile_count, H, W) for grayscale tiles, and otherwise (tile_count, H, W, C).

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     path = os.path.join(directory, "tiles.npz")
    ...     np.savez(path, x=np.zeros((3, 8, 8), np.uint8), y=list("aba"))
    ...     tiles = open_dataset(path)
    ...     tiles[tiles.labels == "a"].shape
    (2, 8, 8)
    """

    def __init__(self, files: LabeledFiles, task_reader: TaskReader) -> None:
        self._files, self._task_reader = files, task_reader
        self.labels, self.groups, self.splits = (
            np.array(column) if column else None
            for column in (files.labels, files.groups, files.splits)
        )

    @cached_property
    def metadata(self) -> dict[str, np.ndarray]:
        return {name: np.array(column) for name, column in self._files.metadata.items()}

    @property
    def paths(self) -> list[str]:
        return list(self._files.paths)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._chunked_array.shape

    def __len__(self) -> int:
        return len(self._files.entries)

    def __repr__(self) -> str:
        return f"<TileDataset of {len(self):,} tiles>"

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple) and len(index) == 2 and index[1] is Ellipsis:
            index = index[0]  # as scikit-learn indexes an array
        if not isinstance(index, int | np.integer):
            rows = np.arange(len(self))[index].tolist()
            return TileDataset(self._files.select_rows(rows), self._task_reader)
        entries = self._files.entries.select([range(len(self))[index]])
        (image,) = _read_images(self._task_reader, entries)
        pixels, valid = image.map_arrays(_drop_single_channel)
        return np.array(pixels) if valid is None else np.ma.array(pixels, mask=~valid, copy=True)

    def create_chunked_array(self) -> "_DecodedArray":
        return self._chunked_array

    def get_training_labels(self) -> tuple[np.ndarray, np.ndarray | None]:
        if self.labels is None:
            raise InputError("The dataset has no labels. Pass y, or labels= to open_dataset.")
        if len(set(self._files.splits or ())) > 1:
            raise InputError(
                'The dataset has several splits. Pass split="train" to open_dataset, or pass '
                "y=dataset.labels to train on all of them."
            )
        if self.groups is not None and "" in self.groups:
            path = self._files.paths[self.groups.tolist().index("")]
            raise InputError(f"{path} has no group, but other tiles do. Pass y=dataset.labels.")
        return self.labels, self.groups

    @cached_property
    def _chunked_array(self) -> "_DecodedArray":
        if not len(self):
            raise InputError("The dataset is empty. Select at least one tile.")
        # These tiles are near the start, because a compressed container has no random access.
        indices = range(min(len(self), _PROBED_TILE_COUNT))
        images = _read_images(self._task_reader, self._files.entries.select(indices))
        pixels = _drop_single_channel(max((image.pixels for image in images), key=np.size))
        shape = len(self), *pixels.shape
        return _DecodedArray(self._files.entries, self._task_reader, shape, pixels.dtype)


@dataclass(frozen=True)
class _DecodedArray:
    """The tiles of `entries`, with the interface that `ChunkedArrayView` requires."""

    entries: EntryList
    task_reader: TaskReader
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        rows = index[0]
        if isinstance(rows, int | np.integer):
            return self[[rows], *index[1:]][0]
        rows = list(range(self.shape[0])[rows] if isinstance(rows, slice) else map(int, rows))
        tiles = np.empty((len(rows), *self.shape[1:3], (*self.shape, 1)[3]), self.dtype)
        for start in range(0, len(rows), _TILES_PER_READ):
            entries = self.entries.select(rows[start : start + _TILES_PER_READ])
            images = _read_images(self.task_reader, entries)
            for offset, (name, image) in enumerate(zip(entries.names, images, strict=True)):
                self._check_image(name, image, tiles.shape[1:])
                tiles[start + offset] = image.pixels
        return tiles.reshape(-1, *self.shape[1:])[:, *index[1:]]

    def _check_image(self, name: str, image: MaskedImage, shape: tuple[int, ...]) -> None:
        pixels = image.pixels
        is_gray_in_color = pixels.shape == (*shape[:2], 1) and shape[2] == 3
        if pixels.dtype != self.dtype or not (pixels.shape == shape or is_gray_in_color):
            raise InputError(
                f"{name} has shape {pixels.shape} and dtype {pixels.dtype}, but other tiles have "
                f"shape {shape} and dtype {self.dtype}. {_LIST_REMEDY}"
            )
        if image.valid is not None and not image.valid.all():
            raise InputError(f"{name} has invalid pixels. {_LIST_REMEDY}")


def _drop_single_channel(array: np.ndarray) -> np.ndarray:
    return array[..., 0] if array.shape[-1] == 1 else array


def _read_images(task_reader: TaskReader, entries: EntryList) -> Sequence[MaskedImage]:
    result = task_reader.read_task(Task(range(len(entries)), entries, EntryList()))
    if result.failures:
        failure = result.failures[0]
        raise InputError(f"Cannot read {entries.names[failure.file_index]}: {failure.reason}.")
    file_indices = [index for batch in result.outputs for index in batch.file_indices.tolist()]
    image_counts = np.bincount(np.array(file_indices, int), minlength=len(entries))
    if (image_counts != 1).any():
        raise InputError(
            f"{entries.names[np.argmax(image_counts != 1)]} is a stack of images. Open a .npy "
            'stack with numpy.load(path, mmap_mode="r"), or use the gputex command.'
        )
    return [
        MaskedImage(pixels, None if batch.valid is None else batch.valid[index])
        for batch in result.outputs
        for index, pixels in enumerate(batch.pixels)
    ]
