"""Label images that serve several channel files, and the centroids and areas of objects."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose
from scipy import ndimage

from gputex.errors import InputError
from gputex.io.sources import FileListing
from gputex.io.sources.label_files import pair_with_labels
from gputex.jobs.tables import row_builders

FEATURES = "features", "--features", "contrast"


def list_label_files(names, labels_path, channel_names):
    for name in names.split():
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).touch()
    images, labels = pair_with_labels(
        FileListing(["in"]).list_until(), Path(labels_path), channel_names
    )
    assert len(images) == len(labels)
    return " ".join(Path(name).stem for name in labels.names)


@pytest.mark.parametrize(
    ("names", "labels_path", "channel_names", "expected"),
    [
        ("in/a.tif in/b.tif in/cells.tif", "in/cells.tif", [], "cells cells"),
        ("in/A_1_w1.tif in/A_1_w2.tif in/A_2_w1.tif m/A_1.png m/A_2.png", "m", [], "A_1 A_1 A_2"),
        ("in/a_dna.tif in/a_gfp.tif in/a_mask.png", "in", [], "a_mask a_mask"),
        (
            "in/a_dna.tif in/a_gfp.tif in/a_dna_masks.png",
            "in",
            ["DNA", "gfp"],
            "a_dna_masks a_dna_masks",
        ),
        ("in/dna/a.tif in/gfp/a.tif in/gfp/b.tif m/a.png m/b.png", "m", ["dna", "gfp"], "a a b"),
        ("in/C1-a.tif in/C10-a.tif m/a_seg.png", "m", ["C1", "C10"], "a_seg a_seg"),
    ],
)
def test_channel_files_share_a_label_file(names, labels_path, channel_names, expected):
    assert list_label_files(names, labels_path, channel_names) == expected


@pytest.mark.parametrize(
    ("names", "labels_path", "message"),
    [
        ("in/a_1.tif in/a_2.tif m/a.png", "m", "a_1.tif has no label file"),
        ("in/a.tif in/a_copy.tif m/a.png", "m", "a_copy.tif has no label file"),
        ("in/a.tif in/a_copy.tif", "in", "has no label file"),
        ("in/a_dna.tif in/a_gfp.tif m/a_dna.png", "m", "--channel-files"),
        ("in/x/a_dna.tif in/y/a_dna.tif m/a.png", "m", "both match"),
        ("in/a.png in/a.tif m/a.png", "m", "both match"),
    ],
)
def test_other_images_do_not_share_a_label_file(names, labels_path, message):
    with pytest.raises(InputError, match=message):
        list_label_files(names, labels_path, [])


@pytest.mark.parametrize("shape", [(20, 30), (5, 20, 30)])
def test_centroids_match_scipy(run_command, monkeypatch, rng, shape):
    monkeypatch.setattr(row_builders, "_LABEL_CHUNK_SIZE", 77)
    labels, is_volume = rng.choice(np.uint16([0, 3, 900, 41]), shape), len(shape) == 3
    tifffile.imwrite("cells.tif", labels)
    metadata = {"axes": "ZYX"[-len(shape) :], "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25}
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(name, rng.integers(0, 256, shape, np.uint8), ome=True, metadata=metadata)
    arguments = "a.tif", "b.tif", "--labels", "cells.tif", "--geometry"
    run_command(*FEATURES, *arguments, *["--volume"] * is_volume)
    table = pd.read_csv("features.csv")
    assert table.path.tolist() == ["a.tif"] * 3 + ["b.tif"] * 3
    expected = ndimage.center_of_mass(np.ones(shape), labels, [3, 41, 900])
    assert_allclose(table.filter(like="centroid"), expected * 2, rtol=1e-12)
    if not is_volume:
        assert_allclose(table.area, table.pixels / 8)
        assert set(table.area_unit) == {"um2"}


def test_objects_of_a_scene_have_map_coordinates(run_command):
    labels = np.zeros((8, 8), np.uint8)
    labels[2:4, 4:8] = 1
    np.save("fields.npy", labels)
    profile = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    with rasterio.open("scene.tif", "w", "GTiff", 8, 8, 1, dtype="uint8", **profile) as file:
        file.write(labels, 1)
    run_command(*FEATURES, "scene.tif", "--labels", "fields.npy", "--geometry")
    row = pd.read_csv("features.csv").iloc[0]
    assert row[["x", "y", "area", "area_unit"]].tolist() == [500_060, 3_999_970, 800, "m2"]
