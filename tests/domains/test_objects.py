"""Features of labeled objects in 2-D images and 3-D volumes."""

import os
import re
from itertools import product

import cv2
import nibabel
import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from reference import pairs as reference

import gputex
from gputex import Haralick, InputError, Laws, region_features

CONTRAST_FAMILY = Haralick("contrast", 16, offsets=[(0, 1)], value_range=(0, 16))


def create_random_labels(rng, shape, label_values):
    """Return a label image with adjacent, concave, disconnected and single-pixel objects."""
    coarse_labels = rng.choice(
        np.array([0, *label_values[1:]], label_values.dtype), [side // 3 + 1 for side in shape]
    )
    labels = np.kron(coarse_labels, np.ones([3] * len(shape), label_values.dtype))[
        tuple(map(slice, shape))
    ]
    labels.flat[7] = label_values[0]
    return labels


@pytest.mark.parametrize(
    "family",
    [Haralick("all", 8), Haralick(levels=256, binning="equalize", opponents=True), Laws(3)],
)
def test_object_features_equal_masked_tile_features(backend, sample_images, rng, family):
    image, mask = np.moveaxis(sample_images[:, :20, :45], 0, 2), rng.random((20, 45)) < 0.95
    label_values = np.array([3, 5, 900, 2**40, 2**64 - 1], np.uint64)
    labels = create_random_labels(rng, mask.shape, label_values)
    actual = region_features(image, labels, family, mask=mask)
    masks = labels == label_values[:, None, None]
    with gputex.config_context(backend="numpy"):
        expected = gputex.tile_features([image] * 5, family, mask=list(masks & mask))
    assert_array_equal(actual.labels, label_values, strict=True)
    assert_array_equal(actual.pixel_counts, masks.sum(axis=(1, 2)))
    assert actual.names == expected.names
    assert_allclose(actual.values, expected.values, rtol=2e-4, atol=2e-4)


def test_label_count_may_exceed_grid_size_with_one_large_object(backend, rng):
    small_object_count = 70_000 if backend != "shim" else 1500
    labels = np.r_[np.arange(2, small_object_count + 2).repeat(2), np.ones(20_000, int)].reshape(
        -1, 200
    )
    image = rng.integers(0, 16, labels.shape, np.uint8)
    actual = region_features(image, labels * 7919, CONTRAST_FAMILY)
    small_contrasts = np.diff(image.ravel()[: 2 * small_object_count].astype(int))[::2] ** 2
    assert_array_equal(actual.labels, np.arange(1, small_object_count + 2) * 7919)
    assert_allclose(
        actual.values[:, 0],
        [np.mean(np.diff(image[-100:].astype(int)) ** 2), *small_contrasts],
        1e-5,
    )


def test_auto_range_excludes_background_pixels(backend):
    image, labels = np.array([[10, 20, 30, 9000]], np.uint16), np.array([[1.0, 1, 1, 0]])
    result = region_features(image, labels, Haralick(value_range="auto"))
    assert result.value_ranges == [((10, 31),)]


def test_label_image_without_objects_produces_empty_table(backend):
    image, labels = np.array([[10, 20, 30, 9000]], np.uint16), np.zeros((1, 4))
    assert region_features(image, labels, CONTRAST_FAMILY).to_pandas().shape == (0, 2)


def test_boolean_labels_define_one_object(backend):
    image, labels = np.array([[10, 20, 30, 9000]], np.uint16), np.array([[True, True, True, False]])
    assert region_features(image, labels, CONTRAST_FAMILY).to_pandas().pixels.to_dict() == {1: 3}


def test_region_features_of_device_input_are_device_arrays(cupy, sample_images, rng):
    image, labels = sample_images[0, :20, :30], create_random_labels(rng, (30, 20), np.arange(1, 9))
    actual = region_features(cupy.asarray(image), cupy.asarray(labels).T)
    expected = region_features(image, labels.T)
    assert_array_equal(actual.values.get(), expected.values)
    assert_array_equal(actual.labels.get(), expected.labels)


def compute_matrix_3d(levels, object_mask, offset):
    counts = np.zeros((8, 8), int)
    for position in np.argwhere(object_mask):
        neighbor = position + offset
        if (
            (neighbor >= 0).all()
            and (neighbor < object_mask.shape).all()
            and object_mask[tuple(neighbor)]
        ):
            counts[levels[tuple(position)], levels[tuple(neighbor)]] += 1
    return counts


@pytest.mark.parametrize("volume", [True, "in-plane"])
@pytest.mark.parametrize("directions", ["each", "merged"])
def test_volume_features_equal_reference(backend, rng, volume, directions):
    image, labels = (
        rng.integers(0, 8, (5, 11, 7)),
        create_random_labels(rng, (5, 11, 7), np.arange(1, 4)),
    )
    names = ["contrast", "entropy", "sum_entropy"]
    family = Haralick(names, 8, (1, 2), directions, value_range=(0, 8))
    offsets = [offset for offset in product((-1, 0, 1), repeat=3) if offset > (0, 0, 0)]
    offsets = np.array(
        offsets if volume is True else [(0, *offset) for offset in reference.DIRECTIONS]
    )
    actual = region_features(image, labels, family, volume=volume)
    for label, row in zip(actual.labels, actual.values, strict=True):
        matrices = [
            [compute_matrix_3d(image, labels == label, distance * offset) for offset in offsets]
            for distance in (1, 2)
        ]
        matrices = np.sum(matrices, axis=1) if directions == "merged" else np.concatenate(matrices)
        expected = [
            reference.compute_features(matrix).get(name, np.nan)
            for matrix in matrices
            for name in names
        ]
        assert_allclose(row, expected, rtol=1e-4, atol=1e-4)


def test_volume_has_thirteen_directions(backend):
    image, labels = np.arange(2).repeat(4).reshape(2, 2, 2).astype(bool), np.ones((2, 2, 2), bool)

    def compute_contrast(**options):
        return region_features(
            image, labels, Haralick("contrast", 2, **options), volume=True
        ).values

    assert compute_contrast(directions="each").shape == (1, 13)
    assert_allclose(
        [compute_contrast(), compute_contrast(directions="merged")], [[[9 / 13]], [[4 / 7]]], 1e-6
    )
    assert compute_contrast(offsets=[(1, 0, 0), (0, 1)], directions="each").tolist() == [[1, 0]]


def test_in_plane_laws_features_are_computed_per_slice_and_channel(rng):
    image = rng.integers(0, 256, (1, 2, 8, 9), np.uint8).repeat(3, axis=0)
    actual = region_features(
        image, np.ones((3, 8, 9), int), Laws(), volume="in-plane", channel_axis=1
    )
    assert_allclose(
        actual.values, gputex.tile_features(image[0], Laws(), channel_axis=0).values, 1e-5
    )


@pytest.mark.parametrize(
    "labels, options, message",
    [
        (-np.ones((4, 4), np.int8), {}, "negative value -1"),
        (np.full((4, 4), 0.5), {}, "value 0.5"),
        (np.full((4, 4), np.nan), {}, "value nan"),
        (np.ones((4, 5), int), {}, r"shape \(4, 5\) but image has shape \(4, 4\)"),
        (np.ones((2, 4, 4), int), {}, "volume=True"),
        (np.ones((4, 4), int), {"volume": True}, "slices, H, W"),
        (np.ones((4, 4), int), {"families": gputex.EdgeSeparation()}, "does not support objects"),
        (np.ones((4, 4), int), {"families": Haralick(offsets=[(1, 0, 0)])}, "three components"),
    ],
)
def test_invalid_region_arguments_raise_input_error(labels, options, message):
    with pytest.raises(InputError, match=message):
        region_features(np.zeros((4, 4), np.uint8), labels, **options)


@pytest.mark.filterwarnings("ignore:No objects in 1 of the label files")
def test_features_command_matches_label_files_and_uses_one_range(run_command, sample_images, rng):
    os.mkdir("cells")
    images = [sample_images[1, :30, :40] * np.uint16(gain) for gain in (3, 20, 5)]
    labels = [
        create_random_labels(rng, (30, 40), np.arange(1, 6, dtype="u2")) * multiplier
        for multiplier in (1, 9, 0)
    ]
    for name, image, image_labels in zip("abc", images, labels, strict=True):
        (
            tifffile.imwrite(f"cells/{name}.tif", image),
            cv2.imwrite(f"cells/{name}_Masks.png", image_labels),
        )
    run_command("features", "cells", "--labels", "cells", "--range", "auto", "-o", "out.parquet")
    table = pd.read_parquet("out.parquet")
    expected = region_features(np.vstack(images), np.vstack(labels), Haralick(value_range="auto"))
    assert table.path.tolist() == ["cells/a.tif"] * 5 + ["cells/b.tif"] * 5
    pd.testing.assert_frame_equal(
        table.iloc[:, 1:], expected.to_pandas().reset_index(), check_dtype=False
    )

    cv2.imwrite("cells/b_Masks.png", labels[1][1:])
    run_command("features", "cells", "--labels", "cells", "--range", "auto", status=3)
    assert "29 x 40, expected 30 x 40" in pd.read_csv("features.csv").error.iloc[-1]
    os.remove("cells/c_Masks.png")
    assert "c.tif has no label file" in run_command(
        "features", "cells", "--labels", "cells", "-o", "x.csv", status=1
    )


@pytest.mark.parametrize("suffix", ["tif", "npy", "nii.gz"])
def test_features_command_reads_volumes_only_with_volume_option(run_command, rng, suffix):
    image = rng.integers(0, 256, (5, 6, 7), np.uint8)
    labels = create_random_labels(rng, image.shape, np.arange(1, 4, dtype=np.int16))
    save_volume = {"tif": tifffile.imwrite, "npy": np.save}.get(suffix) or (
        lambda name, values: nibabel.save(nibabel.Nifti1Image(values.T, np.eye(4)), name)
    )
    save_volume(f"a.{suffix}", image), save_volume(f"b.{suffix}", labels)
    arguments = ["features", f"a.{suffix}", "--labels", f"b.{suffix}", "--directions", "each"]
    assert re.search("volume|channel-axis", run_command(*arguments, status=1))
    for option, volume in [("--volume", True), ("--in-plane", "in-plane")]:
        run_command(*arguments, option, "--overwrite")
        expected = region_features(image, labels, Haralick(directions="each"), volume=volume)
        assert_allclose(pd.read_csv("features.csv")[expected.names], expected.values, rtol=1e-6)


@pytest.fixture
def microscopy_image(sample_images):
    """Write an ImageJ TIFF with a colormap, and its labels as PNG and JPEG. Return both arrays."""
    image, labels = sample_images[1, :20, :20], np.tri(20, dtype=np.uint8)
    green_colormap = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite("a.tif", image, imagej=True, colormap=green_colormap)
    cv2.imwrite("a.png", labels), cv2.imwrite("a.jpg", labels)
    return image, labels


def test_features_command_ignores_imagej_colormap(run_command, microscopy_image):
    run_command("features", "a.tif", "--labels", "a.png")
    expected = region_features(*microscopy_image).values
    assert_allclose(pd.read_csv("features.csv").iloc[:, 3:], expected, 1e-6)


@pytest.mark.usefixtures("microscopy_image")
@pytest.mark.parametrize(
    "input_path, label_path, message",
    [
        ("a.tif", "a.jpg", "JPEG"),
        ("a.tif", "a.tif", "is the input image"),
        (".", ".", "Cannot determine whether"),
    ],
)
def test_features_command_rejects_lossy_or_ambiguous_labels(
    run_command, input_path, label_path, message
):
    assert message in run_command(
        "features", input_path, "--labels", label_path, "-o", "x.csv", status=1
    )
