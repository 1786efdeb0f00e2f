"""Model files: an .npz of arrays and text, with no pickle. docs/classifying.md has the format.

The string keys in this module are part of the format. They must not change when a Python class or
attribute is renamed.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gputex.backends.protocols.classifiers import FeatureScaling
from gputex.classifiers.base import ANY_LENGTH
from gputex.classifiers.novelty import NoveltyStatistics
from gputex.classifiers.one_class import OneClassEstimator
from gputex.domains.extractor import Extractor
from gputex.errors import InputError
from gputex.inputs.tile_sources import PixelFormat
from gputex.inputs.validation import MAX_CHANNELS
from gputex.io.image_metadata import UNIT_LENGTHS, ImageMetadata, create_metadata
from gputex.io.storage import open_file, parse_path
from gputex.io.writers.atomic import open_atomic_file
from gputex.models.feature_pipeline import FeaturePipeline
from gputex.models.input_checks import TileSizes
from gputex.models.model import Model
from gputex.models.recipe import Recipe
from gputex.models.scaling import Scaler
from gputex.quantization.quantizer import Quantizer
from gputex.validation import parse_toml, validate_choice, validate_integer

FORMAT_VERSION = 2
"""Version 2 adds novelty, the area limit, and the value scale and read options of the training
files, which a reader must not ignore. A model that needs none of them is written as version 1."""
_MIN_FORMAT_VERSION = 1
MAX_MODEL_BYTES = 8 << 30
_VERSION_KEY = "gputex_format"
_ESTIMATOR_PREFIX = "classifier."
_NOVELTY_PREFIX = "novelty."
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError)


def write_model(path: str | os.PathLike[str], model: Model, channel_axis: int | None) -> None:
    entries = serialize_model(model, channel_axis)
    with open_atomic_file(path) as file:
        np.savez(file, **entries)


def read_model(path: str | os.PathLike[str]) -> tuple[Model, int | None]:
    """Return the model in `path`, and the `channel_axis` of the estimator that saved it."""
    path = parse_path(path)
    not_a_model_error = InputError(
        f"{path} is not a gputex model. Create one with gputex train or save()."
    )
    with open_file(path) as file:
        if file.read(2) != b"PK":
            raise not_a_model_error
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                is_too_large = (
                    sum(member.file_size for member in archive.zip.filelist) > MAX_MODEL_BYTES
                )
                version = (
                    None
                    if is_too_large or _VERSION_KEY not in archive
                    else int(archive[_VERSION_KEY])
                )
                if version is not None and _MIN_FORMAT_VERSION <= version <= FORMAT_VERSION:
                    return deserialize_model(archive)
        except (
            *_CORRUPTION_ERRORS,
            MemoryError,
            NotImplementedError,
            OSError,
            RuntimeError,
        ) as error:
            raise InputError(
                f"{path} is corrupt ({error}). Restore the file, or retrain the model."
            ) from None
    if version is None or version < _MIN_FORMAT_VERSION:
        raise not_a_model_error
    raise InputError(
        f"{path} has format version {version}, newer than this gputex. Upgrade gputex."
    )


def serialize_model(model: Model, channel_axis: int | None) -> dict[str, Any]:
    """Return the entries of the model file by key."""
    input_metadata = {
        "dtype": model.extractor.pixel_format.dtype,
        "channels": model.extractor.pixel_format.channel_count,
        "channel_axis": None if channel_axis is None else int(channel_axis),
        "tiles": _serialize_tile_sizes(model.tile_sizes),
        "band_names": model.band_names,
        "binnings": [_serialize_quantizer(quantizer) for quantizer in model.extractor.quantizers],
    }
    if model.is_one_class:
        input_metadata["one_class"] = True
    if model.file_metadata:
        input_metadata["files"] = _serialize_file_metadata(model.file_metadata)
    if model.nodata is not None:
        input_metadata["nodata"] = str(model.nodata)  # JSON has no infinity
    if model.alpha:
        input_metadata["alpha"] = model.alpha
    changes_pixels = bool(model.file_metadata and model.file_metadata.scales) or (
        (model.nodata, model.alpha) != (None, None)
    )
    is_format_1 = not (
        model.novelty or model.has_area_limit or model.recipe.augmentation.copies or changes_pixels
    )
    estimator_arrays = model.classifier.serialize_arrays()
    novelty_arrays = _serialize_novelty(model.novelty) if model.novelty else {}
    return {
        _VERSION_KEY: _MIN_FORMAT_VERSION if is_format_1 else FORMAT_VERSION,
        "recipe": model.recipe.to_toml(),
        "input": json.dumps(input_metadata),
        **model.classifier.serialize_targets(),
        "center": model.scaler.mean,
        "spread": model.scaler.std,
        **{_ESTIMATOR_PREFIX + key: array for key, array in estimator_arrays.items()},
        **{_NOVELTY_PREFIX + key: array for key, array in novelty_arrays.items()},
    }


def deserialize_model(entries: Mapping[str, Any]) -> tuple[Model, int | None]:
    """Validate the result of `serialize_model`, and return the model and its `channel_axis`."""
    recipe = Recipe.from_sections(parse_toml(str(entries["recipe"]).encode()))
    input_metadata = json.loads(str(entries["input"]))
    pixel_format = PixelFormat(
        dtype=np.dtype(input_metadata["dtype"]).name,
        channel_count=validate_integer("channels", input_metadata["channels"], 1, MAX_CHANNELS),
    )
    quantizers = tuple(map(_deserialize_quantizer, input_metadata["binnings"]))
    extractor = Extractor(recipe.families, recipe.preprocessing, pixel_format, quantizers)
    _check_quantizers(extractor)

    feature_count = len(extractor.features)
    scaler = replace(
        Scaler.create_identity(recipe.scaling, extractor.features),
        mean=_read_array(entries, "", "center", (feature_count,)),
        std=_read_array(entries, "", "spread", (feature_count,)),
    )
    if not (scaler.std > 0).all():
        raise ValueError(f"'spread' must be positive, got {scaler.std.min()}")

    estimator: Any = (
        OneClassEstimator() if input_metadata.get("one_class") else copy(recipe.classifier)
    )
    estimator.n_features_in_ = feature_count
    estimator.deserialize_targets(entries)
    estimator.deserialize_arrays(partial(_read_array, entries, _ESTIMATOR_PREFIX))
    model = Model(
        recipe,
        FeaturePipeline(extractor, scaler, recipe.min_valid),
        estimator,
        _deserialize_tile_sizes(
            input_metadata["tiles"], int(entries[_VERSION_KEY]) > _MIN_FORMAT_VERSION
        ),
        tuple(input_metadata.get("band_names", ())),
        _deserialize_novelty(entries, scaler, len(estimator.classes_)),
        _deserialize_file_metadata(input_metadata.get("files"), pixel_format.channel_count),
        nodata=float(input_metadata["nodata"]) if "nodata" in input_metadata else None,
        alpha=validate_choice("alpha", input_metadata.get("alpha"), (None, "mask", "band")),
    )
    if model.is_one_class and not model.novelty:
        raise ValueError("a one-class model requires the 'novelty.*' entries")
    return model, input_metadata["channel_axis"]


def _serialize_file_metadata(metadata: ImageMetadata) -> dict[str, Any]:
    return {
        "band_names": metadata.band_names,
        "band_colors": metadata.band_colors,
        "scales": metadata.scales,
        "offsets": metadata.offsets,
        "pixel_size": metadata.pixel_size,
        "pixel_unit": metadata.pixel_unit,
    }


def _deserialize_file_metadata(fields: Any, channel_count: int) -> ImageMetadata | None:
    if fields is None:
        return None
    names, colors, scales, offsets = (
        fields[key] for key in ("band_names", "band_colors", "scales", "offsets")
    )
    if {len(names), len(colors), len(scales)} - {0, channel_count} or len(offsets) != len(scales):
        raise ValueError(f"'files' must describe {channel_count} bands")
    if not all(isinstance(name, str | None) for name in (*names, *colors)):
        raise ValueError("the band names and colors in 'files' must be text")
    if (pixel_unit := fields.get("pixel_unit", "m")) not in UNIT_LENGTHS:
        raise ValueError(f"the pixel unit in 'files' must be one of {', '.join(UNIT_LENGTHS)}")
    scales, offsets = [*map(float, scales)], [*map(float, offsets)]
    return create_metadata(names, colors, scales, offsets, fields["pixel_size"] or (), pixel_unit)


def _serialize_novelty(novelty: NoveltyStatistics) -> dict[str, Any]:
    limits = novelty.constant_limits
    constant_rule = {}
    if limits is not None:
        columns = np.flatnonzero(np.isfinite(limits))
        constant_rule = {"constant_columns": columns, "constant_limits": limits[columns]}
    assert novelty.bounds is not None
    return constant_rule | {
        "bounds": np.nan_to_num(novelty.bounds),  # stored arrays are finite
        "center": novelty.scaling.mean,
        "spread": novelty.scaling.std,
        "columns": novelty.columns,
        "whitening": novelty.whitening,
        "means": novelty.means,
        "class_medians": novelty.class_medians,
    }


def _deserialize_novelty(
    entries: Mapping[str, Any], scaler: Scaler, class_count: int
) -> NoveltyStatistics | None:
    if not any(key.startswith(_NOVELTY_PREFIX) for key in entries):
        return None
    read_array = partial(_read_array, entries, _NOVELTY_PREFIX)
    feature_count = len(scaler.is_logarithmic)
    mean, std = read_array("center", (feature_count,)), read_array("spread", (feature_count,))
    columns = read_array("columns", (ANY_LENGTH,))
    if not (std > 0).all():
        raise ValueError(f"'novelty.spread' must be positive, got {std.min()}")
    if columns.dtype.kind != "i" or not 0 <= columns.min() <= columns.max() < feature_count:
        raise ValueError(f"'novelty.columns' must be indices below {feature_count}")
    limits = None
    if _NOVELTY_PREFIX + "constant_columns" in entries:
        constant_columns = read_array("constant_columns", (ANY_LENGTH,))
        limits = np.full(feature_count, np.inf, np.float32)
        limits[constant_columns] = read_array("constant_limits", constant_columns.shape)
    return NoveltyStatistics(
        FeatureScaling(scaler.parameters.is_logarithmic, scaler.config.log_offset, mean, std),
        columns,
        read_array("whitening", (len(columns), len(columns))),
        read_array("means", (ANY_LENGTH, len(columns))),
        read_array("class_medians", (class_count,)),
        limits,
        read_array("bounds", (2, feature_count)).astype(np.float32),
    )


def _serialize_tile_sizes(sizes: TileSizes) -> dict[str, Any]:
    return {
        "usual": sizes.most_common,
        "smallest_area": sizes.min_area,
        "largest_area": sizes.max_area,
        "cut": sizes.is_tiled,
    }


def _deserialize_tile_sizes(metadata: Mapping[str, Any], has_area_limit: bool) -> TileSizes:
    row_count, column_count = metadata["usual"]
    return TileSizes(
        most_common=(
            validate_integer("usual", row_count, 1),
            validate_integer("usual", column_count, 1),
        ),
        min_area=validate_integer("smallest_area", metadata["smallest_area"], 1),
        max_area=validate_integer("largest_area", metadata["largest_area"], 1),
        is_tiled=metadata["cut"],
        has_area_limit=has_area_limit,
    )


def _serialize_quantizer(quantizer: Quantizer) -> dict[str, Any]:
    return {
        "levels": quantizer.level_count,
        "equalize": quantizer.is_equalized,
        "ranges": quantizer.ranges,
        "thresholds": quantizer.thresholds,
    }


def _deserialize_quantizer(metadata: Mapping[str, Any]) -> Quantizer:
    return Quantizer(
        level_count=metadata["levels"],
        is_equalized=metadata["equalize"],
        ranges=_convert_to_tuples(metadata["ranges"]),
        thresholds=_convert_to_tuples(metadata["thresholds"]),
    )


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value


def _read_array(
    entries: Mapping[str, Any], prefix: str, key: str, expected_shape: tuple[int, ...]
) -> np.ndarray:
    array = entries[prefix + key]
    has_expected_shape = array.ndim == len(expected_shape) and all(
        length > 0 if expected_length == ANY_LENGTH else length == expected_length
        for length, expected_length in zip(array.shape, expected_shape, strict=True)
    )
    if not has_expected_shape:
        raise ValueError(f"{prefix + key!r} has shape {array.shape}, expected {expected_shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{prefix + key!r} contains NaN or infinity")
    return array


def _check_quantizers(extractor: Extractor) -> None:
    """Raise ValueError if a quantizer could produce an out-of-range level; kernels do not check."""
    pixel_format = extractor.preprocessing.get_output_format(extractor.pixel_format)
    for family, quantizer in zip(extractor.families, extractor.quantizers, strict=True):
        level_count = family.quantization.levels
        is_consistent = type(quantizer.level_count) is int and quantizer.level_count == level_count
        if is_consistent and not quantizer.is_per_tile:
            is_consistent = quantizer.get_threshold_table(pixel_format).thresholds.shape == (
                pixel_format.channel_count,
                level_count - 1,
            )
        if not is_consistent:
            raise ValueError(f"'binnings' does not match the recipe's levels={level_count}")
