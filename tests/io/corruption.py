"""Reads truncated and corrupted copies of a file in each format, with seeded changes.

Usage: python tests/io/corruption.py [COPIES_PER_FORMAT] [SEED]

The script limits its address space and the time per file, and exits with 1 on a failure. A crash or
timeout prints the stack, and leaves the file in the printed directory. The test suite runs a part.
"""

import faulthandler
import os
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
from format_samples import write_samples

from gputex.errors import InputError
from gputex.io.entries import InputEntry
from gputex.io.formats import open_rasters, read_volume
from gputex.io.formats.base import wrap_read_errors
from gputex.jobs.reading.scene_reader import DEFAULT_READ_OPTIONS, LABEL_READ_OPTIONS, open_scene

MEMORY_LIMIT_BYTES, TIMEOUT_SECONDS = 4 << 30, 20
HEADER_BYTES = 256


def read_images(path, options=DEFAULT_READ_OPTIONS):
    """Return the pixels, mask and metadata of each image of `path`."""
    entry = InputEntry(str(path))
    with wrap_read_errors(path), ExitStack() as resources:
        if ".nii" in path.name:
            image, _, metadata = read_volume(entry, options)
            return [(pixels, None, metadata) for pixels in image.pixels]
        if path.suffix == ".npy":
            rasters = [open_scene(entry, resources, options)]
        else:
            rasters = open_rasters(entry, options, resources)
        return [(*raster.read_all(), raster.metadata) for raster in rasters]


def create_copies(content, copy_count, rng):
    """Yield the kind and content of `copy_count` changed copies of `content`."""
    for index in range(copy_count):
        if index % 2 == 0:  # every other truncation removes only the last bytes
            max_count = len(content) if index % 4 else 32
            yield "truncated", content[: -rng.integers(1, max_count + 1)]
            continue
        changed = np.frombuffer(content, np.uint8).copy()
        span = min(HEADER_BYTES, len(content)) if index % 4 == 1 else len(content)
        offsets = rng.integers(0, span, rng.integers(1, 9))
        changed[offsets] = rng.integers(0, 256, len(offsets))
        yield "corrupted", changed.tobytes()


def check_samples(paths, copy_count, seed, limit_time=nullcontext):
    """Return the count of each outcome, and the truncated copies that gave another result.

    A truncated copy may be accepted only if it lacks nothing but padding or unused data.
    """
    rng, outcomes, failures = np.random.default_rng(seed), Counter(), []
    for path in paths:
        content, expected = path.read_bytes(), read_images(path)
        for kind, changed_content in create_copies(content, copy_count, rng):
            path.write_bytes(changed_content)
            is_label_file = kind == "corrupted" and rng.random() < 0.25
            options = LABEL_READ_OPTIONS if is_label_file else DEFAULT_READ_OPTIONS
            try:
                with limit_time():
                    actual = read_images(path, options)
            except InputError:
                outcomes[f"{kind}, rejected"] += 1
                continue
            outcomes[f"{kind}, accepted"] += 1
            if kind == "truncated":
                try:
                    np.testing.assert_equal(actual, expected)
                except AssertionError:
                    failures.append(f"{path.name}: {len(changed_content)} of {len(content)} bytes")
        path.write_bytes(content)
    return outcomes, failures


def run_with_limits(copy_count=120, seed=0):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    faulthandler.enable(sys.stdout)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the decoders' warnings

    def limit_time():
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.stdout)
        timer = ExitStack()
        timer.callback(faulthandler.cancel_dump_traceback_later)
        return timer

    with tempfile.TemporaryDirectory() as directory:
        print(f"Directory: {directory}", flush=True)
        paths = write_samples(Path(directory))
        outcomes, failures = check_samples(paths, copy_count, seed, limit_time)
    print(f"{outcomes.total():,} copies of {len(paths)} files: {dict(outcomes)}")
    print(f"Truncated copies with a wrong result: {failures or 'none'}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(run_with_limits(*map(int, sys.argv[1:])))
