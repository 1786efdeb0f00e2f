"""A model stores the --nodata and --alpha of its training command."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

RECIPE = '[[families]]\nkind = "pair_counts"\n[classifier]\nkind = "histogram"\n'


@pytest.mark.parametrize("is_scene", [False, True])
def test_commands_apply_the_read_options_of_training(run_command, rng, is_scene):
    Path("recipe.toml").write_text(RECIPE)
    noise = rng.integers(1, 256, (32, 32, 4), np.uint8)  # tifffile tags band 4 as alpha
    for label, image in [("rough", noise), ("ramp", np.sort(noise, axis=1))]:
        Path("data", label).mkdir(parents=True)
        tifffile.imwrite(f"data/{label}/image.tif", image)
    tifffile.imwrite("labels.tif", np.eye(32, dtype=np.uint8) + 1)
    data = ("data/rough/image.tif", "--labels", "labels.tif", "--samples", 9)
    options = ("--recipe", "recipe.toml", "--nodata", 0, "--alpha", "band", "--tile", 16)
    run_command("train", *(data if is_scene else ["data"]), *options)
    noise[:16] = 0
    tifffile.imwrite("data/rough/image.tif", noise)

    run_command("segment", "model.npz", "data/rough/image.tif")
    np.testing.assert_array_equal(tifffile.imread("classes.tif") == 255, noise[..., 0] == 0)
    classify = ("classify", "model.npz", "data", "--tile", 16)
    for arguments, expected_count in [
        (classify, 2),
        ((*classify, "--nodata", "nan"), 0),
        *([] if is_scene else [(("evaluate", "data", "--model", "model.npz"), 2)]),
    ]:
        run_command(*arguments, "--json", "summary.json", "--overwrite")
        assert json.loads(Path("summary.json").read_text())["invalid_count"] == expected_count
