"""Write the texture feature map of a scene."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from gputex.domains.extractor import Extractor
from gputex.domains.maps import FeatureMapper
from gputex.errors import InputError
from gputex.io.blocks import Block
from gputex.io.rasters import BandStackRaster
from gputex.jobs.family_selection import FamilySelection
from gputex.jobs.plotting.previews import draw_bands
from gputex.jobs.reading.scene_reader import SceneReader
from gputex.jobs.scenes.scene_job import SceneJob, create_file_sampler, run_scene_job
from gputex.validation import validate_integer, validate_unique

MAX_BANDS = 4096


def write_feature_map(
    selection: FamilySelection, job: SceneJob, window: int, step: int, bands: Sequence[int] | None
) -> FeatureMapper:
    """Write the feature map of `job.scene`. `bands` are 1-based and exclude an alpha band."""
    families, preprocessing = selection.resolve_families()
    if preprocessing.normalize:
        raise InputError(
            "Feature maps do not support per-window normalization. Pass a recipe without normalize."
        )
    job.check_outputs(selection.recipe_name)
    with ExitStack() as resources:
        scene = SceneReader(job.scene, resources, job.read_options)
        band_count = scene.read(Block(0, 0, 1, 1)).pixels.shape[2]
        band_numbers = bands or [
            channel + 1 for channel in preprocessing.channels or range(band_count)
        ]
        band_indices = tuple(
            validate_integer("--bands", number, 1, band_count) - 1
            for number in validate_unique("--bands", band_numbers)
        )
        if band_indices != tuple(range(band_count)):
            scene.raster = BandStackRaster([scene.raster], band_indices)
        scene.apply_mask(job.mask)
        mapper = FeatureMapper(families, window, step, scene.shape, create_file_sampler(scene))
        if mapper.band_count > MAX_BANDS:
            raise InputError(
                f"The map would have {mapper.band_count:,} bands; the maximum is {MAX_BANDS:,}. "
                "Select fewer input bands with --bands."
            )
        band_names = _format_band_names(mapper.extractor, scene, band_indices, band_count)
        tags = {"WINDOW": str(window), "VALUE_RANGES": str(mapper.extractor.result_metadata[1])}
        thumbnails = run_scene_job(
            job, scene, mapper, dtype=mapper.dtype, band_names=band_names, nodata=np.nan, tags=tags
        )
    if job.preview:
        draw_bands(job.preview, *thumbnails, band_names)
    return mapper


def _format_band_names(
    extractor: Extractor, scene: SceneReader, band_indices: Sequence[int], band_count: int
) -> list[str]:
    """Return the feature names, with the band names or numbers of `scene` as channel names."""
    scene_names = scene.band_names
    if len(set(scene_names) - {None}) != band_count:
        scene_names = tuple(f"b{index + 1}" for index in range(band_count))
    channel_names = [str(scene_names[index]) for index in band_indices]
    if len(band_indices) == 1 and band_count > 1:
        return [f"{channel_names[0]}_{name}" for name in extractor.names]
    return extractor.format_names(channel_names)
