"""An output never replaces an input, and has one writer at a time."""

import os
import shutil
from pathlib import Path

import cv2
import pytest
import tifffile

from gputex.errors import InputError
from gputex.io.sources import FileListing
from gputex.io.writers.atomic import create_atomic_path
from gputex.io.writers.output_lock import lock_outputs


@pytest.fixture(autouse=True)
def _write_scene(sample_images, monkeypatch):
    monkeypatch.setenv("GPUTEX_THREADS", "1")
    tifffile.imwrite("scene.tif", sample_images[0, :16, :16])
    cv2.imwrite("scene.png", sample_images[0, :16, :16])


def write_vrt(name, source_name):
    Path(name).write_text(
        '<VRTDataset rasterXSize="16" rasterYSize="16"><VRTRasterBand dataType="Byte" band="1">'
        f'<SimpleSource><SourceFilename relativeToVRT="1">{source_name}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )


def check_input_is_preserved(run_command, arguments, input_name):
    expected_content, expected_names = Path(input_name).read_bytes(), sorted(os.listdir())
    assert "is also an input" in run_command(*arguments.split(), "--overwrite", status=1)
    assert Path(input_name).read_bytes() == expected_content
    assert sorted(os.listdir()) == expected_names


@pytest.mark.parametrize(
    ("arguments", "target", "link"),
    [
        ("map link.tiff -o scene.tif", "scene.tif", "link.tiff"),
        ("map scene.tif --mask link --preview scene.png", "scene.png", "link"),
        ("map scene.png --mask link.tif -o out.tif", "out.tif.msk", "link.tif"),
        ("edges link.jpg -o scene.png", "scene.png", "link.jpg"),
        ("features in -o table.csv", "table.csv", "in/link.png"),
        ("features scene.png --mask link.png -o table.csv", "table.csv", "link.png"),
        ("train scene.tif --labels scene.png --mask link.png", "model.npz", "link.png"),
    ],
)
def test_output_cannot_replace_the_target_of_a_link(run_command, arguments, target, link):
    os.mkdir("in")
    if not os.path.exists(target):
        shutil.copy("scene.png", target)
    os.symlink(os.path.abspath(target), link)
    check_input_is_preserved(run_command, arguments, target)


def test_output_cannot_replace_the_source_of_a_nested_vrt(run_command):
    write_vrt("inner.vrt", "scene.tif"), write_vrt("outer.vrt", "inner.vrt")
    check_input_is_preserved(run_command, "map outer.vrt -o scene.tif", "scene.tif")


def test_report_cannot_replace_an_image_of_the_manifest(run_command):
    os.mkdir("report"), shutil.copy("scene.png", "report/mistakes.png")
    Path("list.csv").write_text("path,label\nscene.png,a\nreport/mistakes.png,b")
    check_input_is_preserved(run_command, "evaluate list.csv -o report", "report/mistakes.png")


def test_fingerprint_of_a_vrt_changes_with_its_nested_source():
    write_vrt("inner.vrt", "scene.tif"), write_vrt("outer.vrt", "inner.vrt")

    def get_fingerprint():
        return FileListing(["outer.vrt"]).list_until().get_fingerprint()

    initial_fingerprint = get_fingerprint()
    assert get_fingerprint() == initial_fingerprint
    os.utime("scene.tif", (1, 1))
    assert get_fingerprint() != initial_fingerprint


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        ("map scene.tif", "texture.tif"),
        ("map scene.tif --preview preview.png", "preview.png"),
        ("segment model.npz scene.tif", "classes.tif"),
        ("train data", "model.npz"),
        ("edges scene.png", "edges.png"),
        ("evaluate list.csv -o .", "predictions.csv"),
        ("classify model.npz scene.png --json summary.json", "summary.json"),
    ],
)
def test_concurrent_writer_is_rejected(run_command, arguments, output):
    Path("list.csv").write_text("path,label\nscene.png,a")
    with lock_outputs(Path(output)):
        error = run_command(*arguments.split(), "--overwrite", status=1)
    assert f"Another job is writing {output}" in error


def test_two_outputs_cannot_be_the_same_file():
    os.symlink("out.tif", "out.png")
    with (
        pytest.raises(InputError, match="same file"),
        lock_outputs(Path("out.tif"), Path("out.png")),
    ):
        pass


def test_lock_deletes_only_the_temporary_files_of_its_output():
    temporary_paths = {}
    for name in ("scene.tif", "scene.png"):
        with pytest.raises(KeyError), create_atomic_path(name) as temporary_paths[name]:
            raise KeyError
        temporary_paths[name].touch()  # as a killed process leaves it
    with lock_outputs(Path("scene.tif")):
        pass
    assert set(os.listdir()) == {"scene.png", "scene.tif", temporary_paths["scene.png"].name}
