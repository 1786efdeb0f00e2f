"""Serialize the settings that must match for a job to resume: job.json, in format 1.

Every key and every name within a value is a literal here, so renaming code cannot change them.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import fields
from hashlib import blake2b, file_digest
from itertools import batched, chain
from pathlib import Path
from typing import Any

from gputex.domains.extractor import Extractor
from gputex.families import Family, Haralick
from gputex.inputs.tile_sources import PixelFormat
from gputex.io.entries import EntryList, stat_files
from gputex.io.formats.dependencies import list_dependencies
from gputex.io.storage import open_file
from gputex.jobs.reading.tasks import compute_digest
from gputex.jobs.reading.tiling import TilingOptions

type JobState = dict[str, Any]

FORMAT_VERSION = 1
_INPUTS_KEY, _PIXEL_FORMAT_KEY = "list of inputs", "kind of image"
_DESCRIPTIONS = {
    "format": "job state format",
    _INPUTS_KEY: "list of inputs",
    "way of cutting tiles": "set of tiling options",
    "model": "model",
    "--probabilities": "value of --probabilities",
    "--reject-threshold": "value of --reject-threshold",
    "--allow-shift": "value of --allow-shift",
    "--geometry": "value of --geometry",
    "recipe": "recipe",
    "value range": "value range",
    _PIXEL_FORMAT_KEY: "dtype or channel count",
}


def serialize_job_state(
    entry_lists: Sequence[EntryList],
    tiling: TilingOptions,
    pixel_format: PixelFormat,
    computation: JobState,
) -> JobState:
    """Return the content of job.json.

    `computation` is the result of `serialize_prediction` or `serialize_extraction`.
    """
    tiling_options = {
        "tile": tiling.tile,
        "stride": tiling.stride,
        "channel_axis": tiling.channel_axis,
        "level": tiling.level or 0,
        "mask": tiling.mask,
        "skip_blank": tiling.skip_blank,
        "blank_spread": tiling.blank_spread,
    }
    if (tiling.nodata, tiling.alpha) != (None, None):
        tiling_options |= {"nodata": repr(tiling.nodata), "alpha": tiling.alpha}
    if size := tiling.pixel_size:
        tiling_options["pixel_size"] = [size.height, size.width, size.unit]
    if tiling.cover_edges:
        tiling_options["cover_edges"] = True
    mask_digest = tiling.mask and compute_digest(
        stat_files([tiling.mask, *list_dependencies(tiling.mask)])
    )
    state = {
        "format": FORMAT_VERSION,
        _INPUTS_KEY: _hash_names(entry_lists),
        "way of cutting tiles": [tiling_options, mask_digest],
        **computation,
        _PIXEL_FORMAT_KEY: [pixel_format.dtype, pixel_format.channel_count],
    }
    return json.loads(json.dumps(state))


def serialize_prediction(
    model_path: Path, with_probabilities: bool, reject_threshold: float | None
) -> JobState:
    """Return the settings of `classify`. `reject_threshold` is None if the model has no novelty."""
    with open_file(str(model_path)) as file:
        model_digest = file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    state = {"model": model_digest, "--probabilities": with_probabilities}
    if reject_threshold is not None:
        state["--reject-threshold"] = repr(reject_threshold)  # JSON has no infinity
    return state


def serialize_extraction(extractor: Extractor, has_objects: bool, volume_mode: Any) -> JobState:
    families = (_format_family(family, has_objects, volume_mode) for family in extractor.families)
    channels, normalize = extractor.preprocessing.channels, extractor.preprocessing.normalize
    preprocessing = _format_call("Preparation", {"channels": channels, "normalize": normalize})
    quantizers = (
        _format_call(
            "Binning",
            {
                "levels": quantizer.level_count,
                "equalize": quantizer.is_equalized,
                "ranges": quantizer.ranges,
                "thresholds": quantizer.thresholds,
            },
        )
        for quantizer in extractor.quantizers
    )
    return {
        "recipe": _format_tuple([_format_tuple(families), preprocessing, repr(volume_mode)]),
        "value range": _format_tuple(quantizers),
    }


def describe_first_change(stored_state: JobState, state: JobState) -> str | None:
    """Describe the first key of `state` that differs from a non-empty `stored_state`, or None."""
    changed_keys = (key for key, value in state.items() if value != stored_state.get(key))
    return next((_DESCRIPTIONS[key] for key in changed_keys), None) if stored_state else None


def get_stored_pixel_format(
    stored_state: JobState, entry_lists: Sequence[EntryList]
) -> PixelFormat | None:
    """Return the pixel format that an earlier run on the same entries determined."""
    if stored_state and stored_state.get(_INPUTS_KEY) == _hash_names(entry_lists):
        return PixelFormat(*stored_state[_PIXEL_FORMAT_KEY])
    return None


def _hash_names(entry_lists: Sequence[EntryList]) -> str:
    digest = blake2b(digest_size=16)
    for names in batched(chain.from_iterable(entries.names for entries in entry_lists), 4096):
        digest.update("\0".join((*names, "")).encode(errors="surrogatepass"))
    return digest.hexdigest()


def _format_family(family: Family, has_objects: bool, volume_mode: Any) -> str:
    """Format `family` as a call. Its class and parameter names are public, and thus stable."""
    family_class: Any = Haralick if isinstance(family, Haralick) else type(family)
    parameters = {field.name: getattr(family, field.name) for field in fields(family_class)}
    if has_objects and family_class is Haralick:
        return _format_call("ObjectHaralick", parameters | {"solid": volume_mode is True})
    return _format_call(family_class.__name__, parameters)


def _format_call(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _format_tuple(items: Iterable[str]) -> str:
    formatted_items = list(items)
    return (
        f"({formatted_items[0]},)"
        if len(formatted_items) == 1
        else f"({', '.join(formatted_items)})"
    )
