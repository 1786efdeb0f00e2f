"""Sample windows from slides or scenes with polygons or label rasters, and train on them."""

import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gputex.classifiers.base import check_classes
from gputex.errors import InputError
from gputex.inputs.tile_sources import PixelFormat
from gputex.io.blocks import Block
from gputex.io.entries import EntryList, LocalFileReader
from gputex.io.image_metadata import ImageMetadata
from gputex.io.masked_image import MaskedImage
from gputex.io.pixel_conversion import MetadataChecks, MetadataConverter
from gputex.io.polygons import is_polygon_file
from gputex.io.sources import LabeledFiles
from gputex.io.storage import Url, parse_path
from gputex.jobs.reading.scene_reader import PixelConverter, SceneReader
from gputex.jobs.reading.tiling import TilingOptions
from gputex.jobs.reading.working_size import record_pixel_size, set_training_size
from gputex.jobs.training.labeled_data import DataOptions, select_training_files
from gputex.jobs.training.training import serialize_training
from gputex.models import scene_samples
from gputex.models.model_file import write_model
from gputex.models.recipe import Recipe
from gputex.models.scene_samples import SceneSamples, WindowCenters, WindowStack


class SamplingOptions(NamedTuple):
    label_field: str | None = None
    samples: int | None = None  # windows per class
    unlabelled: int | None = None
    mask: Path | None = None

    def check_compatibility(self, files: LabeledFiles, tiling: TilingOptions) -> None:
        if not files.has_annotations:
            if any(value is not None for value in self):
                raise InputError(
                    "--label-field, --samples, --unlabelled and --mask require --labels, or a "
                    "manifest with the columns path and annotations."
                )
        elif tiling.stride is not None or tiling.level:
            raise InputError(
                "--stride and --level cannot be combined with --labels or annotations. Pass "
                "--samples to set the number of windows, and --pixel-size to set the resolution."
            )
        elif self.label_field is not None and not any(map(is_polygon_file, files.labels)):
            raise InputError(f"--label-field requires polygons, but {files.labels[0]} is a raster.")
        elif self.unlabelled is not None and all(map(is_polygon_file, files.labels)):
            raise InputError(
                f"--unlabelled requires a label raster, but {files.labels[0]} contains polygons."
            )


class SceneWindows(NamedTuple):
    """The windows of `files`. Each array has one item per window."""

    files: LabeledFiles
    stack: MaskedImage
    all_metadata: list[ImageMetadata]  # one per file
    metadata: ImageMetadata  # to which the pixels were converted
    labels: np.ndarray
    file_indices: np.ndarray
    corners: np.ndarray  # in pixels of the working size
    input_corners: np.ndarray  # in level-0 pixels
    neighborhood_ids: np.ndarray
    polygon_names: np.ndarray  # "" for a label raster

    @property
    def has_label_raster(self) -> bool:
        return bool((self.polygon_names == "").any())

    def get_slide_groups(self) -> np.ndarray | None:
        """Return the slide, or the manifest's group, of each window, if there are several."""
        groups = self.files.groups or []
        return np.array(groups)[self.file_indices] if len(set(groups)) > 1 else None

    def serialize_counts(self) -> dict[str, Any]:
        """Return the keys of `train --json`; see docs/json.md."""
        groups = self.get_slide_groups()
        counts = Counter(filter(None, (self.polygon_names if groups is None else groups).tolist()))
        return serialize_training(Counter(self.labels.tolist())) | {
            "groups": [
                {"name": name, "tile_count": count} for name, count in sorted(counts.items())
            ]
        }


def list_single_scene(path: Path, label_path: str | Path, options: DataOptions) -> LabeledFiles:
    if (
        options.group_pattern is not None
        or options.group_column is not None
        or (options.ignores_groups)
    ):
        raise InputError("The group options cannot be combined with --labels.")
    entries = EntryList.from_names([str(path)], LocalFileReader())
    return LabeledFiles(entries, [parse_path(label_path)], has_annotations=True)


def train_on_scenes(
    files: LabeledFiles,
    output_path: Path,
    recipe: Recipe,
    tiling: TilingOptions,
    options: SamplingOptions,
) -> SceneWindows:
    """Train on the train split of `files`, or on all of them, and write the model."""
    windows = sample_training_windows(select_training_files(files), tiling, options)
    samples = SceneSamples(*windows.stack, windows.labels, windows.neighborhood_ids)
    model = replace(
        scene_samples.fit_samples(recipe, samples, windows.get_slide_groups()),
        file_metadata=windows.metadata,
        nodata=tiling.nodata,
        alpha=tiling.alpha,
    )
    write_model(output_path, model, channel_axis=None)
    return windows


def sample_training_windows(
    files: LabeledFiles, tiling: TilingOptions, options: SamplingOptions
) -> SceneWindows:
    if len(files.entries) > 1:
        tiling = set_training_size(tiling, files.entries)
    windows = sample_windows(files, tiling, options, allows_one_class=len(files.entries) > 1)
    check_classes(np.unique(windows.labels).tolist())
    return windows


def sample_windows(
    files: LabeledFiles,
    tiling: TilingOptions,
    options: SamplingOptions,
    convert_pixels: PixelConverter | None = None,
    allows_one_class: bool = True,
) -> SceneWindows:
    """Sample each class equally from the files that contain it. One file is open at a time.

    By default, pixels are converted to the file that declares the most metadata.
    """
    window = tiling.tile or scene_samples.DEFAULT_WINDOW
    sample_count = scene_samples.DEFAULT_SAMPLES if options.samples is None else options.samples
    options = options._replace(samples=sample_count)
    if urls := [path for path in (*files.paths, *files.labels) if isinstance(path, Url)]:
        raise InputError(f"Annotated scenes must be local files. Download {urls[0]} first.")
    if duplicates := [path for path, count in Counter(files.paths).items() if count > 1]:
        raise InputError(f"The manifest lists {duplicates[0]} twice. Merge its annotations.")

    def open_scene(path: str, resources: ExitStack) -> SceneReader:
        scene = SceneReader(Path(path), resources, tiling.read_options)
        scene.apply_mask(options.mask)
        return scene

    all_centers, all_names, all_metadata, formats = [], [], [], []
    for path, label_path in zip(files.paths, files.labels, strict=True):
        with ExitStack() as resources:
            scene = open_scene(path, resources)
            centers, names = _sample_scene(scene, label_path, window, options, allows_one_class)
            pixels = scene.read(Block(0, 0, 1, 1)).pixels
        all_centers.append(centers)
        all_names.append(names)
        all_metadata.append(scene.metadata)
        formats.append(PixelFormat(pixels.dtype.name, pixels.shape[2]))
    labels = _unify_labels([centers.labels for centers in all_centers])
    if not len(labels):
        raise InputError("No labeled pixel is valid. Check the labels, mask and nodata value.")
    file_indices = np.repeat(np.arange(len(all_names)), list(map(len, all_names)))
    random_keys = np.concatenate([centers.random_keys for centers in all_centers])
    class_indices = np.unique(labels, return_inverse=True)[1]
    file_ranks = _rank_within_groups(class_indices * len(all_names) + file_indices, random_keys)
    is_selected = _rank_within_groups(class_indices, file_ranks) < sample_count

    metadata = max(all_metadata, key=lambda item: sum(map(bool, item[:3])))
    pixel_format = formats[all_metadata.index(metadata)]
    converter = convert_pixels or MetadataConverter(
        metadata, *pixel_format, MetadataChecks.TRAINING
    )
    stack, columns = None, []
    for file_index, (path, centers) in enumerate(zip(files.paths, all_centers, strict=True)):
        centers = centers.select_rows(is_selected[file_indices == file_index])
        if not len(centers.labels):
            continue
        with ExitStack() as resources:
            scene = open_scene(path, resources)
            scene.convert_pixels = converter
            if stack is None:
                pixels = scene.read(Block(0, 0, 1, 1)).pixels
                stack = WindowStack(int(is_selected.sum()), window, pixels)
            corners = centers.get_corners(scene.shape, window)
            stack.append_windows(partial(_read_block, scene, stack.pixels), corners)
        neighborhood_ids = centers.get_neighborhood_ids(scene.shape, window) + (file_index << 44)
        input_corners = np.rint(corners * scene.raster.scale).astype(np.int64)
        columns.append((corners, input_corners, neighborhood_ids))
    assert stack
    corners, input_corners, neighborhood_ids = map(np.concatenate, zip(*columns, strict=True))
    return SceneWindows(
        files,
        MaskedImage(stack.pixels, stack.valid),
        all_metadata,
        record_pixel_size(metadata, all_metadata, tiling.pixel_size),
        labels[is_selected],
        file_indices[is_selected],
        corners,
        input_corners,
        neighborhood_ids,
        np.concatenate(all_names)[is_selected],
    )


def _sample_scene(
    scene: SceneReader,
    label_path: str,
    window: int,
    options: SamplingOptions,
    allows_one_class: bool,
) -> tuple[WindowCenters, np.ndarray]:
    """Return the window centers of `scene`, and the name of the polygon of each."""
    assert options.samples is not None
    scene_samples.validate_window(window, scene.shape)
    if is_polygon_file(label_path):
        from gputex.jobs.training.polygon_samples import sample_polygons

        return sample_polygons(scene, label_path, options.label_field, window, options.samples)
    read_labels = scene.open_aligned_raster(Path(label_path)).read
    centers = scene_samples.sample_centers(
        scene.shape,
        scene.read,
        read_labels,
        window,
        options.samples,
        options.unlabelled,
        allows_one_class,
    )
    return centers, np.full(len(centers.labels), "")


def _read_block(scene: SceneReader, stack: np.ndarray, block: Block) -> MaskedImage:
    image = scene.read(block)
    expected, actual = (
        PixelFormat(pixels.dtype.name, pixels.shape[-1]) for pixels in (stack, image.pixels)
    )
    if actual != expected:
        raise InputError(
            f"{scene.path} has the pixel format {actual}, but an earlier scene has {expected}. "
            "Convert all scenes to one format."
        )
    return image


def _unify_labels(label_arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate the labels of all files. They are integers if all of them spell one."""
    labels = np.concatenate([array.astype(str) for array in label_arrays])
    names = np.unique(labels).tolist()
    spellings: dict[str, str] = {}
    for name in names:
        if (first_spelling := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"The annotations have the classes {first_spelling!r} and {name!r}, which differ "
                "only in case. Use the same spelling if they are the same class; otherwise rename "
                "one."
            )
    is_numeric = all(re.fullmatch("0|[1-9][0-9]{0,17}", name) for name in names)
    return labels.astype(np.int64) if is_numeric else labels


def _rank_within_groups(group_ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
    order, ranks = np.lexsort((keys, group_ids)), np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(group_ids[order], group_ids[order])
    return ranks
