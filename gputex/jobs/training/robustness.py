"""Measure the accuracy of models on perturbed copies of their test tiles."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from gputex.domains.extractor import Extractor
from gputex.inputs.tile_sources import TileSource
from gputex.inputs.validation import open_tiles
from gputex.io.image_batch import ImageBatch
from gputex.io.masked_image import MaskedImage
from gputex.io.sources import FileListing
from gputex.jobs.reading.dataset_reader import DatasetReader
from gputex.jobs.reading.tile_batches import open_batch
from gputex.jobs.training.labeled_tiles import LabeledTiles
from gputex.jobs.training.predictions import compute_prediction_rows, decode_prediction_rows
from gputex.models import perturbations
from gputex.models.augmentation import (
    create_image_rng,
    create_tile_source,
    get_level_size,
    iter_image_blocks,
    map_images,
)
from gputex.models.model import Model

MAX_TILE_COUNT = 2000

type Perturbation = Callable[[MaskedImage], MaskedImage]


class RobustnessResult(NamedTuple):
    perturbation: str
    tile_count: int
    correct_count: int
    rejected_count: int


def create_test_perturbations(extractor: Extractor) -> dict[str, Perturbation]:
    """Return the perturbations that are defined for the pixel format, by display name."""

    def change_pixels(function: Callable[..., np.ndarray], *arguments: object) -> Perturbation:
        return lambda image: image._replace(pixels=function(image.pixels, *arguments))

    def add_noise(image: MaskedImage) -> MaskedImage:
        std = 2 * get_level_size(extractor, image.pixels)
        return change_pixels(perturbations.add_noise, std, create_image_rng(image))(image)

    def add_offset(pixels: np.ndarray) -> np.ndarray:
        return pixels + 5 * get_level_size(extractor, pixels)

    candidates: list[tuple[str, Perturbation, bool]] = [  # True if for 8-bit pictures only
        ("None", lambda image: image, False),
        ("JPEG 90", change_pixels(perturbations.compress_jpeg, 90), True),
        ("JPEG 75", change_pixels(perturbations.compress_jpeg, 75), True),
        ("Noise 2", add_noise, False),
        ("Blur 0.5", change_pixels(perturbations.blur_pixels, 0.5), False),
        ("Gamma 0.8", change_pixels(perturbations.apply_gamma, 0.8), True),
        ("Scale 0.9", partial(perturbations.rescale_image, factor=0.9), False),
        ("Rotation 90", partial(perturbations.reorient_image, symmetry_index=6), False),
        # Augmentation includes none of the following.
        ("6 bits", change_pixels(lambda pixels: (pixels & 0b11111100) + 2), True),
        ("WebP 95", change_pixels(_compress_webp, 95), True),
        ("Sharpen 0.3", change_pixels(_sharpen_pixels, 0.3), False),
        ("Contrast 0.9", change_pixels(_scale_contrast, 0.9), False),
        ("Offset 5", change_pixels(add_offset), False),
    ]
    is_8_bit = perturbations.is_8_bit_gray_or_rgb(extractor.pixel_format)
    return {
        name: perturb
        for name, perturb, requires_8_bits in candidates
        if is_8_bit or not requires_8_bits
    }


def _compress_webp(pixels: np.ndarray, quality: int) -> np.ndarray:
    return perturbations.recode_image(pixels, ".webp", [cv2.IMWRITE_WEBP_QUALITY, quality])


def _sharpen_pixels(pixels: np.ndarray, amount: float) -> np.ndarray:
    """Apply an unsharp mask with a sigma of 1 pixel."""
    return pixels + amount * (pixels - perturbations.blur_pixels(pixels, 1))


def _scale_contrast(pixels: np.ndarray, factor: float) -> np.ndarray:
    means = pixels.mean(axis=(0, 1), dtype=np.float64)
    return means + factor * (pixels - means)


def measure_robustness(
    test_tiles: LabeledTiles,
    fold_indices: np.ndarray,
    fold_models: Mapping[int, Model],
    reject_threshold: float,
    progress: Callable[[float], None],
) -> list[RobustnessResult]:
    """Classify a seeded sample of the tiles under each perturbation, with their folds' models."""
    sample_rows = np.random.default_rng(0).permutation(len(fold_indices))[:MAX_TILE_COUNT]
    sample, fold_indices = test_tiles.select_rows(sample_rows), fold_indices[sample_rows]
    test_perturbations = create_test_perturbations(next(iter(fold_models.values())).extractor)

    def list_keys(files: np.ndarray, positions: Mapping[str, np.ndarray]) -> list[tuple[int, ...]]:
        return list(
            map(tuple, np.c_[files, *(positions[name] for name in sample.positions)].tolist())
        )

    sample_files, file_positions = np.unique(sample.file_indices, return_inverse=True)
    rows_by_key = {key: row for row, key in enumerate(list_keys(file_positions, sample.positions))}

    def count_outcomes(tiles: TileSource, labels: np.ndarray, model: Model) -> np.ndarray:
        """Return the numbers of correct and of rejected `tiles` under each perturbation."""
        counts = np.zeros((len(test_perturbations), 2), np.int64)
        for images in iter_image_blocks(tiles):
            block_labels, labels = labels[: len(images)], labels[len(images) :]
            for index, perturb in enumerate(test_perturbations.values()):
                perturbed_images = map_images(
                    partial(_perturb_image, perturb), images, tiles.context.thread_count
                )
                rows, is_usable = compute_prediction_rows(
                    model, create_tile_source(tiles, perturbed_images)
                )
                predicted = decode_prediction_rows(model, rows, reject_threshold).labels
                counts[index] += (
                    (predicted == block_labels[is_usable]).sum(),
                    (predicted == "").sum(),
                )
        return counts

    def compute_batch(batch: ImageBatch) -> list[np.ndarray]:
        outputs = []
        for tiles, file_indices, positions in open_batch(sample.task_reader, (), batch):
            rows = np.array(
                [rows_by_key.get(key, -1) for key in list_keys(file_indices, positions)]
            )
            for fold_index, model in fold_models.items():
                if len(indices := np.flatnonzero((rows >= 0) & (fold_indices[rows] == fold_index))):
                    labels = sample.labels[rows[indices]]
                    outputs.append(count_outcomes(tiles.take(indices), labels, model))
        return outputs

    total_counts = np.zeros((len(test_perturbations), 2), np.int64)
    if sample.windows:
        with open_tiles(*sample.windows, channel_axis=-1) as windows:
            for fold_index, model in fold_models.items():
                rows = np.flatnonzero(fold_indices == fold_index)
                if len(rows := rows[np.argsort(sample.tile_indices[rows])]):
                    tiles = windows.take(sample.tile_indices[rows])
                    total_counts += count_outcomes(tiles, sample.labels[rows], model)
        progress(1)
    else:
        listing = FileListing(entries=sample.entries.select(sample_files.tolist()))
        with DatasetReader(listing, sample.task_reader) as reader:
            for task_result in reader.process_files(compute_batch):
                if task_result.failures:
                    raise reader.create_read_error(task_result.failures[0])
                total_counts += sum(task_result.outputs)
                progress(task_result.task.completed_file_count / len(sample_files))
    return [
        RobustnessResult(name, len(sample_rows), *counts)
        for name, counts in zip(test_perturbations, total_counts.tolist(), strict=True)
    ]


def _perturb_image(perturb: Perturbation, image: MaskedImage) -> MaskedImage:
    pixels, valid = perturb(image)
    return MaskedImage(perturbations.convert_to_dtype(pixels, image.pixels.dtype), valid)
