"""Time every family on inputs that it was not optimized for, varying one factor at a time.

    python bench/sweep.py [--backend cuda] [--interface function estimator command] [--million]

Prints each case's time per pixel pair (per pixel, for families without offsets), relative to the
family's fastest case. Startup time is subtracted from a command's time.
"""

import argparse
import io
import math
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomli_w

import gputex
from gputex import cli, families
from gputex.backends import choose_backend
from gputex.families.haralick.conventions import UNSER_FEATURES
from gputex.jobs.sample_images import create_labeled_tiles, load_sample_images

FAMILIES = {
    "default eight": ("haralick", {}),
    "Unser's nine": ("haralick", {"features": UNSER_FEATURES}),
    "pair counts": ("pair_counts", {}),
    "Laws": ("laws", {}),
    "edge separation": ("edge_separation", {}),
    "edge co-occurrence": ("edge_cooccurrence", {}),
    "edge orientation": ("edge_orientation", {}),
}
PIXEL_COUNTS = {"numpy": 2**23, "cuda": 2**29}  # enough to saturate the processor
MAX_COST_RATIO = 4


class Case(NamedTuple):
    side: int = 64
    batch_size: int | None = None
    dtype: str = "uint8"
    level_count: int = 32
    offset_count: int = 4
    channel_count: int = 1
    is_masked: bool = False
    content: str = "photographs"


FACTORS = {
    "side": (8, 33, 150, 224, 512, 2048),
    "batch_size": (1, 100),
    "dtype": ("uint16", "float32"),
    "level_count": (8, 64, 256),
    "offset_count": (1, 8, 32),
    "channel_count": (3,),
    "is_masked": (True,),
    "content": ("noise", "constant"),
}


def create_tiles(case, pixel_count):
    rng, scene = np.random.default_rng(0), np.tile(np.hstack(load_sample_images()), (4, 2))[None]
    if case.content != "photographs":
        scene = rng.integers(0, 256, scene.shape, np.uint8) * (case.content == "noise")
    tile_count = case.batch_size or max(2, pixel_count // case.side**2 // case.channel_count)
    tiles, _ = create_labeled_tiles(scene, case.side, case.side)
    tiles = np.resize(
        tiles.astype(case.dtype), (tile_count, case.channel_count, case.side, case.side)
    )
    tiles = np.ascontiguousarray(tiles.transpose(0, 2, 3, 1))
    return tiles, rng.random(tiles.shape[1:3]) < 0.9 if case.is_masked else None


def get_case_parameters(family_name, case):
    candidates = [
        (row_offset, column_offset)
        for row_offset in range(5)
        for column_offset in range(-4, 5)
        if (row_offset, column_offset) > (0, 0)
    ]
    offsets = sorted(candidates, key=lambda offset: math.hypot(*offset))[: case.offset_count]
    parameters = {} if family_name.startswith("edge") else {"value_range": (0, 256)}
    pair_parameters = {"levels": case.level_count, "offsets": offsets}
    return (
        parameters | pair_parameters if family_name in ("haralick", "pair_counts") else parameters
    )


def measure_seconds(function, round_count):
    if round_count > 1:  # single-round cases are long, and earlier cases compiled their kernels
        function()
    durations = []
    for _ in range(round_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def run_command(*arguments):
    with redirect_stdout(io.StringIO()):
        if exit_status := cli.run_command(list(map(str, arguments))):
            raise SystemExit(exit_status)


def time_command(family_name, parameters, tiles, mask, round_count):
    with tempfile.TemporaryDirectory() as directory:
        input_path, recipe_path = Path(directory, "in.npy"), Path(directory, "recipe.toml")
        recipe_path.write_text(tomli_w.dumps({"families": [{"kind": family_name, **parameters}]}))
        arguments = [input_path, "--recipe", recipe_path, "--channel-axis=-1", "--overwrite"]
        if mask is not None:
            np.save(mask_path := Path(directory, "mask.npy"), mask)
            arguments += ["--mask", mask_path]
        run_features = partial(
            run_command, "features", *arguments, "-o", Path(directory, "out.parquet")
        )
        np.save(input_path, tiles)
        total_seconds = measure_seconds(run_features, round_count)
        np.save(input_path, tiles[:1])
        startup_seconds = measure_seconds(run_features, round_count)
    if tiles.nbytes < 2**20:  # startup dominates, so it is not subtracted
        return total_seconds
    return (total_seconds - startup_seconds) * len(tiles) / (len(tiles) - 1)


def time_case(interface, family_name, parameters, tiles, mask, backend):
    family = families.FAMILIES[family_name](**parameters)
    round_count = 1 if tiles.nbytes > 2**30 else 3
    if interface == "command":
        return time_command(family_name, parameters, tiles, mask, min(round_count, 2))
    tiles = choose_backend(backend).xp.asarray(tiles)
    if interface == "function":
        return measure_seconds(
            partial(gputex.tile_features, tiles, family, mask=mask, channel_axis=-1), round_count
        )
    transformer = gputex.TextureFeatures(family, channel_axis=-1).fit(tiles[:100])
    return measure_seconds(partial(transformer.transform, tiles, mask=mask), round_count)


def run_sweep(name, interface, options):
    family_name, base_parameters = FAMILIES[name]
    has_offsets, costs = family_name in ("haralick", "pair_counts"), {}
    factors = FACTORS | {"batch_size": FACTORS["batch_size"] + (10**6,) * options.million}
    pixel_count = PIXEL_COUNTS[options.backend] * (8 if interface == "command" else 1)
    pixel_count //= 8 if family_name in ("edge_separation", "edge_cooccurrence") else 1
    cases = [("default", Case())] + [
        (f"{factor} {value}", Case(**{factor: value}))
        for factor, values in factors.items()
        for value in values
        if has_offsets or factor not in ("level_count", "offset_count")
    ]
    for label, case in cases:
        tiles, mask = create_tiles(case, pixel_count)
        parameters = base_parameters | get_case_parameters(family_name, case)
        absolute_offsets = np.abs(parameters["offsets"]) if has_offsets else np.zeros((1, 2))
        pair_count = (
            len(tiles) * case.channel_count * (case.side - absolute_offsets).prod(axis=1).sum()
        )
        case_seconds = time_case(interface, family_name, parameters, tiles, mask, options.backend)
        costs[label] = case_seconds / pair_count
    small_labels = ("batch_size 1", "batch_size 100")
    min_cost = min(cost for label, cost in costs.items() if label not in small_labels)
    unit = "pair" if has_offsets else "pixel"
    print(f"\n{name}, {interface}: minimum {min_cost * 1e9:.3g} ns per {unit}")
    sorted_costs = sorted(costs.items(), key=lambda item: -item[1])
    markers = {
        label: "(small)"
        if label in small_labels
        else ("!" if cost > MAX_COST_RATIO * min_cost else "")
        for label, cost in sorted_costs
    }
    print(
        "; ".join(
            f"{label} {cost / min_cost:.1f}x{markers[label]}" for label, cost in sorted_costs
        ),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", choices=PIXEL_COUNTS, default="numpy")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    interfaces = ("function", "estimator", "command")
    parser.add_argument("--interface", nargs="+", choices=interfaces, default=interfaces[:1])
    parser.add_argument("--million", action="store_true", help="add a batch of 4 GB")
    options = parser.parse_args()
    with gputex.config_context(backend=options.backend, threads=options.threads):
        for name in options.family:
            for interface in options.interface:
                run_sweep(name, interface, options)


if __name__ == "__main__":
    main()
