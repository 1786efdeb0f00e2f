"""Read files with the tile size, pixel size and pixel format of a model."""

from dataclasses import replace

from gputex.errors import InputError
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.reading.tiling import AreaLimit, TilingOptions
from gputex.jobs.reading.working_size import get_model_size
from gputex.models.model import Model


def create_model_reader(
    model: Model, model_channel_axis: int | None, tiling: TilingOptions, allow_shift: bool
) -> TaskReader:
    """Return a reader for `tiling`, whose unset options are taken from the model."""
    if tiling.tile is None and model.tile_sizes.is_tiled:
        tiling = replace(tiling, tile=model.tile_sizes.most_common[0])
    if tiling.channel_axis is None:
        tiling = replace(tiling, channel_axis=model_channel_axis)
    tiling = replace(tiling, **model.get_read_options(tiling.nodata, tiling.alpha))
    if tiling.level is None and not tiling.pixel_size:
        tiling = replace(tiling, pixel_size=get_model_size(model, allow_shift))
    return TaskReader(
        _limit_area(tiling.validate_stride(), model),
        pixel_format=model.extractor.pixel_format,
        convert_pixels=model.create_pixel_converter(allow_shift),
    )


def _limit_area(tiling: TilingOptions, model: Model) -> TilingOptions:
    """Return `tiling` with the area limit of `model`. Raise InputError if the tiles exceed it."""
    sizes = model.tile_sizes
    if not model.has_area_limit:
        return tiling
    if tiling.tile is None:
        return replace(tiling, area_limit=AreaLimit(sizes.max_input_area, sizes.most_common))
    if tiling.tile**2 > sizes.max_input_area:
        raise InputError(
            f"--tile {tiling.tile} has over four times the area of the largest training tile. "
            f"Pass --tile {min(sizes.most_common)}, or train on tiles of that size."
        )
    return tiling
