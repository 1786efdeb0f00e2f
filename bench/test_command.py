"""Peak memory of `gputex classify`. `commands.py` measures its throughput."""

import subprocess
import sys

import numpy as np
import pytest

import gputex

PEAK_MEMORY_SCRIPT = """
import sys
from gputex.cli import run_command as run
assert run(sys.argv[1:]) == 0
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("tile_count", [100_000, 1_000_000])
def test_peak_memory(record_result, create_tiles, labeled_tiles, tmp_path, tile_count):
    stack = np.lib.format.open_memmap(tmp_path / "tiles.npy", "w+", np.uint8, (tile_count, 64, 64))
    stack.reshape(-1, 1000, 64, 64)[:] = create_tiles(1000)
    del stack
    gputex.TextureClassifier().fit(*labeled_tiles).save(tmp_path / "model.npz")
    arguments = [tmp_path / "model.npz", tmp_path / "tiles.npy", "-o", tmp_path / "out.csv"]
    output = subprocess.check_output(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, "classify", *arguments], text=True
    )
    (tmp_path / "tiles.npy").unlink()
    record_result(
        "Peak memory of gputex classify on a .npy stack (MB)",
        f"gputex, {tile_count:,} tiles",
        int(output.split()[-1]) / 1024,
    )
