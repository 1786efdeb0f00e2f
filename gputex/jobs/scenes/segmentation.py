"""Write the class raster of a scene."""

import math
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gputex.backends.protocols.classifiers import UNLABELED
from gputex.classifiers.one_class import ANOMALY_LABEL, NORMAL_LABEL
from gputex.errors import InputError
from gputex.io.blocks import Block
from gputex.jobs.plotting.previews import create_class_colors, draw_bands, draw_classes
from gputex.jobs.reading.scene_reader import SceneReader
from gputex.jobs.reading.working_size import (
    get_model_size,
    warn_if_pixel_sizes_differ,
)
from gputex.jobs.scenes.scene_job import SceneJob, create_file_sampler, run_scene_job
from gputex.models.input_shift import check_model_input
from gputex.models.model import REJECTED, Model, validate_reject_threshold
from gputex.models.model_file import read_model
from gputex.models.segmentation import NoveltyMapper, Segmenter


class SegmentationOptions(NamedTuple):
    window: int | None = None
    step: int | None = None
    reject_threshold: float = 1.0
    allow_shift: bool = False


class PixelCount(NamedTuple):
    name: str
    values: str  # in the output raster
    pixel_count: int


class SegmentationSummary(NamedTuple):
    pixel_counts: list[PixelCount]  # with nodata last
    rejected_count: int = 0  # included in the nodata count
    is_anomaly_map: bool = False


def segment_file(
    model_path: Path, job: SceneJob, options: SegmentationOptions
) -> SegmentationSummary:
    """Write the class raster of `job.scene`, or its anomaly map for a one-class model."""
    validate_reject_threshold("--reject-threshold", options.reject_threshold)
    model, _ = read_model(model_path)
    job.check_outputs(model_path)
    overrides = model.get_read_options(job.read_options.nodata, job.read_options.alpha)
    target = job.read_options.pixel_size
    overrides["pixel_size"] = target or get_model_size(model, options.allow_shift)
    with ExitStack() as resources:
        scene = SceneReader(job.scene, resources, job.read_options._replace(**overrides))
        warn_if_pixel_sizes_differ([scene.metadata], model, target)
        scene.apply_mask(job.mask)
        scene.convert_pixels = model.create_pixel_converter(options.allow_shift)
        scene.read(Block(0, 0, 1, 1))  # raises if the metadata is incompatible
        sampler = create_file_sampler(scene)
        try:
            pixel_format = next(iter(sampler(1))).pixel_format
            check_model_input(model, pixel_format, sampler, options.allow_shift, is_scene=True)
        except InputError as error:
            raise InputError(f"{job.scene}: {error}") from None
        write_output = _write_anomaly_map if model.is_one_class else _write_class_raster
        return write_output(model, job, scene, options)


def _write_class_raster(
    model: Model, job: SceneJob, scene: SceneReader, options: SegmentationOptions
) -> SegmentationSummary:
    classes = model.classifier.classes_
    class_names, raster_values = [str(name) for name in classes], _assign_raster_values(classes)
    # The first two bins are REJECTED and UNLABELED, which are both nodata.
    bin_values = np.concatenate([raster_values[[-1, -1]], raster_values[:-1]])
    bin_counts, counts_lock = np.zeros(len(bin_values), np.int64), threading.Lock()

    def convert_class_indices(class_indices: np.ndarray) -> np.ndarray:
        """Count the pixels of each class, and return their raster values."""
        bins = np.subtract(class_indices, REJECTED, dtype=np.intp)
        block_counts = np.bincount(bins.ravel(), minlength=len(bin_counts))
        with counts_lock:
            bin_counts[:] += block_counts
        return bin_values.take(bins)

    palette = np.zeros((int(raster_values[-1]) + 1, 3), np.uint8)
    palette[raster_values[:-1]] = create_class_colors(len(class_names))
    scene_thumbnail, class_thumbnail = run_scene_job(
        job,
        scene,
        Segmenter(model, scene.shape, options.window, options.step, options.reject_threshold),
        convert_class_indices,
        dtype=raster_values.dtype,
        band_names=["class"],
        nodata=int(raster_values[-1]),
        tags={
            f"CLASS_{value}": name for value, name in zip(raster_values, class_names, strict=False)
        },
        palette=palette,
    )
    if job.preview:
        class_thumbnail.bands = np.maximum(class_thumbnail.bands, UNLABELED)
        draw_classes(job.preview, scene_thumbnail, class_thumbnail, class_names)
    rejected_count, unlabeled_count, *class_counts = bin_counts.tolist()
    pixel_counts = map(
        PixelCount,
        [*class_names, "no class"],
        map(str, raster_values),
        [*class_counts, rejected_count + unlabeled_count],
    )
    return SegmentationSummary(list(pixel_counts), rejected_count)


def _write_anomaly_map(
    model: Model, job: SceneJob, scene: SceneReader, options: SegmentationOptions
) -> SegmentationSummary:
    threshold, counts, counts_lock = options.reject_threshold, np.zeros(2, int), threading.Lock()

    def count_pixels(novelty: np.ndarray) -> np.ndarray:
        block_counts = np.count_nonzero(novelty <= threshold), np.count_nonzero(novelty > threshold)
        with counts_lock:
            counts[:] += block_counts
        return novelty

    # The map is constant within each cell, so it compresses well.
    job = replace(job, compression=job.compression or "deflate")
    mapper = NoveltyMapper(model, scene.shape, options.window, options.step)
    thumbnails = run_scene_job(
        job,
        scene,
        mapper,
        count_pixels,
        dtype=mapper.dtype,
        band_names=["novelty"],
        nodata=np.nan,
        tags={"REJECT_THRESHOLD": str(threshold)},
    )
    if job.preview:
        draw_bands(job.preview, *thumbnails, ["novelty"])
    normal_count, anomaly_count = counts.tolist()
    pixel_counts = [
        PixelCount(NORMAL_LABEL, f"<= {threshold:g}", normal_count),
        PixelCount(ANOMALY_LABEL, f"> {threshold:g}", anomaly_count),
        PixelCount("no class", "NaN", math.prod(scene.grid.shape) - normal_count - anomaly_count),
    ]
    return SegmentationSummary(pixel_counts, is_anomaly_map=True)


def _assign_raster_values(classes: np.ndarray) -> np.ndarray:
    """Return the raster value of each of `classes`, followed by the nodata value.

    Numeric classes from 0 to 65534 keep their values; other classes are numbered from 1.
    """
    is_numeric = classes.dtype.kind in "biuf" and 0 <= classes.min() <= classes.max() < 65535
    values = classes.astype(np.int64) if is_numeric else np.arange(1, len(classes) + 1)
    dtype = np.uint8 if values.max() < 255 else np.uint16
    return np.append(values, np.iinfo(dtype).max).astype(dtype)
