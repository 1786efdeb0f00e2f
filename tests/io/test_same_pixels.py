"""Every command reads the same pixels and validity mask from a file.

Each command runs until it has configured its reader. To include your own files, set the environment
variable EXTRA_SAMPLE_DIRECTORY.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from format_samples import SHAPE, create_noise, write_raster, write_samples
from numpy.testing import assert_array_equal
from PIL import Image

from gputex import cli
from gputex.io.formats import LISTED_SUFFIXES
from gputex.io.masked_image import MaskedImage
from gputex.jobs.plotting import edge_figure
from gputex.jobs.reading.dataset_reader import DatasetReader
from gputex.jobs.reading.scene_reader import SceneReader
from gputex.jobs.workers import process_pool


class ReaderConfigured(BaseException):
    """Stops a command. The argument is what its reader returned."""


def write_masked_samples(directory):
    rgb, valid = create_noise((*SHAPE, 3)), np.tri(*SHAPE, dtype=bool)
    rgba = Image.fromarray(np.dstack([rgb, valid * np.uint8(255)]))
    rgba.save(directory / "alpha.png"), rgba.save(directory / "alpha.tif")
    exif = Image.Exif()
    exif[274] = 6
    for name in ("rotated.jpg", "rotated.tif", "world.jpg"):
        Image.fromarray(rgb).save(directory / name, exif=exif)
    (directory / "world.jgw").write_text("10\n0\n0\n-10\n500\n900\n")
    write_raster(directory / "sidecar.png", rgb[None, ..., 0], driver="PNG", nodata=7)
    tifffile.imwrite(directory / "inverted.tif", rgb[..., :2].transpose(2, 0, 1), photometric=0)
    names = "alpha.png alpha.tif rotated.jpg rotated.tif world.jpg sidecar.png inverted.tif"
    return [directory / name for name in names.split()]


def copy_samples(paths):
    """Copy each file and its sidecars to a name with a unique stem."""
    Path("images").mkdir()
    for index, path in enumerate(paths):
        for source in path.parent.glob(path.name.partition(".")[0] + ".*"):
            shutil.copy(source, f"images/{index}_{source.name}")
    return [f"images/{index}_{path.name}" for index, path in enumerate(paths)]


def read_dataset(reader):
    """Return the images of each readable file of `reader`, before any conversion for a model."""
    task_reader = reader._pool.task_reader
    tiling = replace(task_reader.tiling, area_limit=None)
    task_reader = replace(task_reader, tiling=tiling, pixel_format=None, convert_pixels=None)
    images = {}
    for index, name in enumerate(reader.entries.names):
        result = task_reader.read_task(reader._create_task([index], 0))
        batches = [MaskedImage(batch.pixels, batch.valid) for batch in result.outputs]
        if len(batches) == 1 and not result.failures and not isinstance(batches[0].pixels, list):
            images[os.path.relpath(name)] = batches[0].map_arrays(
                lambda array: array.reshape(-1, *array.shape[-3:])
            )
    return images


@pytest.fixture
def run_until_read(monkeypatch):
    def stop_with(read):
        def stop_command(*arguments):
            raise ReaderConfigured(read(*arguments))

        return stop_command

    def run_command(*arguments):
        with pytest.raises(ReaderConfigured) as stop:
            cli.run_command([*map(str, arguments)])
        return stop.value.args[0]

    open_scene = edge_figure.open_scene
    monkeypatch.setattr(process_pool, "_Worker", Mock())
    monkeypatch.setattr(DatasetReader, "__enter__", stop_with(read_dataset))
    monkeypatch.setattr(
        SceneReader, "apply_mask", stop_with(lambda scene, _: scene.raster.read_all())
    )
    monkeypatch.setattr(
        edge_figure, "open_scene", stop_with(lambda *arguments: open_scene(*arguments).read_all())
    )
    return run_command


def assert_same_image(actual, expected, description):
    for actual_array, expected_array in [
        (actual.pixels, expected.pixels),
        (actual.get_valid_mask(), expected.get_valid_mask()),
    ]:
        actual_array = actual_array.reshape(-1, *actual_array.shape[-3:])
        assert_array_equal(actual_array, expected_array, description, strict=True)


@pytest.mark.parametrize("options", [[], ["--nodata", 7]], ids=["default", "nodata"])
def test_commands_read_the_same_pixels_and_mask(run_until_read, tmp_path, options):
    model_path = Path(__file__).parents[1] / "stored" / "format1-kernel.npz"
    Path("samples").mkdir(), Path("labels").mkdir()
    paths = [*write_samples(tmp_path / "samples"), *write_masked_samples(tmp_path / "samples")]
    if directory := os.environ.get("EXTRA_SAMPLE_DIRECTORY"):
        paths += [
            path for path in Path(directory).rglob("*") if path.name.endswith(LISTED_SUFFIXES)
        ]
    if options:
        paths = [path for path in paths if path.stem in ("gray", "array", "pages", "alpha", "geo")]
    names = copy_samples([path for path in paths if ".nii" not in path.name])
    expected = run_until_read("features", *names, *options)
    assert set(names) - set(expected) <= {name for name in names if "multi_color" in name}
    if options:
        for image in expected.values():
            assert not image.get_valid_mask()[image.pixels == 7].any()
    rows = [f"{name},{index % 2}" for index, name in enumerate(expected)]
    Path("list.csv").write_text("\n".join(["path,label", *rows]))
    single_names = [name for name, image in expected.items() if len(image.pixels) == 1]
    volume_names = [name for name in expected if name.endswith(".tif") and name not in single_names]
    for name, image in expected.items():
        shape = image.pixels.shape[name in single_names : 3]
        np.save(f"labels/{Path(name).stem}.npy", np.ones(shape, np.uint8))
    for command, command_names in [
        (["classify", model_path, *expected], expected),
        (["train", "list.csv"], expected),
        (["evaluate", "list.csv"], expected),
        (["features", *single_names, "--labels", "labels"], single_names),
        (["features", *volume_names, "--labels", "labels", "--volume"], volume_names),
    ]:
        actual = run_until_read(*command, *options)
        for name in command_names:
            assert_same_image(actual[name], expected[name], f"{command[0]} {name}")
    for name in single_names:
        commands = [["map"], ["segment", model_path], ["train", "--labels", "list.csv"], ["edges"]]
        for command in commands:
            actual = run_until_read(*command, name, *options)
            assert_same_image(actual, expected[name], f"{command[0]} {name}")
