"""Writes tiles as GeoJSON with the properties that QuPath imports."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gputex.io.writers.atomic import open_atomic_file

_DECIMALS = 2  # the precision of QuPath's geometries


class TileObjects(NamedTuple):
    bounds: np.ndarray  # (tile_count, 4): left, top, right and bottom, in level-0 pixels
    properties: Sequence[str]  # from `format_classification` or `format_name`
    measurements: Mapping[str, np.ndarray]  # NaN is omitted


def format_classification(class_name: str, color: Sequence[int]) -> str:
    """Return the JSON member for a class. QuPath splits its name at colons into derived classes.

    It rejects a class without a color, or with a name that is blank or contains a line break.
    """
    names = filter(None, (" ".join(name.split()) for name in class_name.split(":")))
    classification = {"name": ": ".join(names) or "Unnamed", "color": list(map(int, color))}
    return f'"classification":{json.dumps(classification, separators=(",", ":"))}'


def format_name(name: str) -> str:
    return f'"name":{json.dumps(name)}'


def write_tile_objects(path: Path, batches: Iterable[TileObjects]) -> None:
    with open_atomic_file(path) as file:
        file.write(b'{"type":"FeatureCollection","features":[')
        separator = "\n"
        for tiles in batches:
            for feature in _format_features(tiles):
                file.write(f"{separator}{feature}".encode())
                separator = ",\n"
        file.write(b"\n]}\n")


def _format_features(tiles: TileObjects) -> Iterator[str]:
    keys = list(map(json.dumps, tiles.measurements))
    rows = zip(
        tiles.bounds.round(_DECIMALS).tolist(),
        tiles.properties,
        *(values.tolist() for values in tiles.measurements.values()),
        strict=True,
    )
    for bounds, properties, *values in rows:
        left, top, right, bottom = map(str, bounds)
        measurements = ",".join(
            f'{key}:"Infinity"' if value == math.inf else f"{key}:{value:.6g}"
            for key, value in zip(keys, values, strict=True)
            if not math.isnan(value)
        )
        yield (
            f'{{"type":"Feature","geometry":{{"type":"Polygon","coordinates":[[[{left},{top}],'
            f"[{right},{top}],[{right},{bottom}],[{left},{bottom}],[{left},{top}]]]}},"
            f'"properties":{{"objectType":"tile",{properties},"measurements":{{{measurements}}}}}}}'
        )
