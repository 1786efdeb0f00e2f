import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optional_packages import import_or_skip
from reference import pairs as reference

import gputex
from gputex import Haralick
from gputex.backends.protocols.pair_config import FEATURES, RequiredSums, add_dependencies

MATRIX_FREE_FEATURES = [
    name
    for name in FEATURES
    if not add_dependencies(FEATURES[name].required_sums) & RequiredSums.MATRIX
]
FLOAT32_FEATURES = [name for name in FEATURES if name not in ("imc1", "imc2")]


def assert_matches_reference(images, masks, family):
    actual = gputex.tile_features(images, family, mask=masks).values
    assert actual.dtype == np.float32
    default_groups = [
        [
            (distance * row_offset, distance * column_offset)
            for row_offset, column_offset in reference.DIRECTIONS
        ]
        for distance in family.distances
    ]
    offset_groups = [family.offsets] if family.offsets else default_groups
    for index, image in enumerate(images):
        valid_mask = True if masks is None or masks[index] is None else masks[index]
        levels = np.where(valid_mask, image.astype(int) * family.levels // 256, -1)
        expected, tolerances = reference.compute_feature_row(
            levels, family.levels, offset_groups, family.features, family.directions
        )
        assert_array_equal(np.isnan(actual[index]), np.isnan(expected))
        mismatch_indices = np.flatnonzero(abs(actual[index] - expected) > tolerances)
        assert not len(mismatch_indices), (
            index,
            [family.columns[i] for i in mismatch_indices],
            actual[index, mismatch_indices],
            expected[mismatch_indices],
        )


def create_corner_case_images(rng, sample_images):
    """Return images and masks of many sizes, including some whose sums cancel or are zero."""
    stripes = np.tile(np.array([0, 255], np.uint8), (20, 10))
    outlier_image = np.full((64, 64), 255, np.uint8)
    outlier_image[5, 5] = 0
    images = [
        *(
            sample_images[0, :64, :64],
            sample_images[1, :17, :23],
            sample_images[2, :70, :141],
            sample_images[1, :2, :2],
        ),
        *(
            rng.integers(0, 256, (33, 40), np.uint8),
            np.full((9, 9), 200, np.uint8),
            stripes,
            outlier_image,
        ),
        np.array([[0, 0, 255, 255, 0]], np.uint8),  # independent neighbors: imc2 is 0
        *(sample_images[1, :31, :29], sample_images[1, :8, :8]),
    ]
    masks = [None] * (len(images) - 2) + [rng.random((31, 29)) < 0.6, np.zeros((8, 8), bool)]
    return images, masks


@pytest.mark.parametrize("levels", [2, 32, 51, 256])
@pytest.mark.parametrize(
    "names", ["all", FLOAT32_FEATURES, MATRIX_FREE_FEATURES], ids=["all", "float32", "sdh"]
)
def test_features_equal_reference(backend, rng, sample_images, levels, names):
    family = Haralick(names, levels, directions="each")
    assert_matches_reference(*create_corner_case_images(rng, sample_images), family)


@pytest.mark.parametrize("directions", ["mean", "range", "merged"])
@pytest.mark.parametrize("levels", [16, 200])
def test_combined_directions_at_several_distances_equal_reference(
    backend, rng, sample_images, directions, levels
):
    family = Haralick(["correlation", "entropy", "mcc"], levels, (1, 2, 9), directions)
    assert_matches_reference(*create_corner_case_images(rng, sample_images), family)


@pytest.mark.parametrize("name", [*FEATURES, "mcc"])
def test_single_feature_equals_reference(backend, sample_images, name):
    assert_matches_reference(
        sample_images[:, :20, :20], None, Haralick([name], 9, offsets=[(1, -2)])
    )


@pytest.mark.parametrize(
    "levels, names", [(256, ["entropy", "variance"]), (256, ["contrast"]), (32, ["asm"])]
)
def test_features_of_large_image_equal_reference(backend, sample_images, levels, names):
    assert_matches_reference(
        sample_images[1:2, :, :400], None, Haralick(names, levels, offsets=[(0, 1), (3, 3)])
    )


@pytest.mark.parametrize("row_count", [257, 258], ids=["65535-pairs", "65790-pairs"])
def test_matrix_cell_counts_do_not_overflow_16_bits(backend, sample_images, row_count):
    tiles = np.zeros((4, row_count, 256), np.uint8)
    tiles[1], tiles[2, 0] = sample_images[1, :row_count, :256], 9
    family = Haralick(["entropy", "variance"], 256, offsets=[(0, 1), (3, 3)])
    assert_matches_reference(tiles, None, family)


@pytest.mark.parametrize("seed", range(8))
def test_features_equal_reference_for_random_parameters(backend, seed):
    rng = np.random.default_rng(seed)
    max_offset = rng.choice([2, 17, 40])
    offsets = {
        tuple(offset)
        for offset in rng.integers(-max_offset, max_offset, (rng.integers(2, 12), 2)).tolist()
    }
    family = Haralick(
        rng.choice(list(FEATURES), 4, replace=False).tolist(),
        int(rng.integers(2, 257) if seed % 2 else rng.integers(2, 65)),
        directions=str(rng.choice(["mean", "range", "each", "merged"])),
        offsets=sorted(offsets - {(0, 0)}),
    )
    images = [rng.integers(0, 256, rng.integers(2, 80, 2), np.uint8) for _ in range(5)]
    masks = [rng.random(image.shape) < rng.choice([0.3, 0.9, 1]) for image in images]
    assert_matches_reference(images, masks, family)


def test_features_match_scikit_image(backend, sample_images):
    skimage_feature = import_or_skip("skimage.feature")
    angles = -np.arange(4) * np.pi / 4
    names = [
        "mean",
        "variance",
        "correlation",
        "contrast",
        "dissimilarity",
        "homogeneity",
        "ASM",
        "energy",
        "entropy",
    ]
    family = Haralick([name.lower() for name in names], directions="each")
    actual = gputex.tile_features(sample_images[:, :64, :64], family).values.reshape(3, 4, -1)
    actual[..., -1] *= np.log(2)
    for image, rows in zip(sample_images, actual, strict=True):
        matrix = skimage_feature.graycomatrix(image[:64, :64] // 8, [1], angles, 32, True, True)
        assert_allclose(
            rows.T, [skimage_feature.graycoprops(matrix, name)[0] for name in names], rtol=1e-4
        )


def test_features_match_mahotas(backend, sample_images):
    mahotas = import_or_skip("mahotas")
    names = """asm contrast correlation variance homogeneity sum_average sum_variance sum_entropy
        entropy difference_variance difference_entropy imc1 imc2""".split()  # noqa: SIM905
    family = Haralick(names, 256, directions="each", offsets=[(0, 1), (1, 1), (1, 0), (1, -1)])
    actual = gputex.tile_features(sample_images[:, :64, :64], family).values.reshape(3, 4, -1)
    expected = [
        mahotas.features.haralick(image[:64, :64], use_x_minus_y_variance=True)
        for image in sample_images
    ]
    assert_allclose(actual, expected, rtol=1e-4)


def test_columns_are_ordered_by_family_channel_distance_direction_feature(backend, rng):
    tiles = rng.integers(0, 256, (2, 2, 12, 12), np.uint8)
    families = [
        Haralick(["mean", "contrast"], 8, (1, 2), "each"),
        Haralick(["asm"], 9, offsets=[(1, -2)]),
    ]
    result = gputex.tile_features(tiles, families, channel_axis=1)
    assert result.names[:3] == ["ch0_mean_d1_0deg", "ch0_contrast_d1_0deg", "ch0_mean_d1_45deg"]
    assert result.names[-3:] == ["ch1_contrast_d2_135deg", "ch0_asm", "ch1_asm"]
    expected = reference.compute_features(reference.compute_matrix(tiles[1, 1] // 32, 8, (-2, 2)))[
        "contrast"
    ]
    assert result.to_pandas().loc[1, "ch1_contrast_d2_45deg"] == pytest.approx(expected)
    channels_last_result = gputex.tile_features(
        np.moveaxis(tiles, 1, -1).copy(), families, channel_axis=-1
    )
    assert_array_equal(channels_last_result.values, result.values)


def test_with_range_appends_range_columns_to_mean_columns(backend, sample_images):
    def compute_features(features, **options):
        return gputex.tile_features(
            sample_images[:, :20, :20], Haralick(features, 16, (1, 2), **options)
        )

    combined_result = compute_features(["mean", "contrast"], with_range=["asm", "contrast"])
    separate_results = [
        compute_features(["mean", "contrast"]),
        compute_features(["asm", "contrast"], directions="range"),
    ]
    assert combined_result.names[:4] == [
        "mean_d1",
        "contrast_d1",
        "asm_d1_range",
        "contrast_d1_range",
    ]
    for result in separate_results:
        assert_allclose(combined_result.to_pandas()[result.names], result.values, 1e-5)


def test_duplicate_column_names_get_family_index_prefix(sample_images):
    result = gputex.tile_features(sample_images[0], [Haralick("mean", 8), Haralick("mean", 16)])
    assert result.names == ["f0_mean", "f1_mean"]


def compute_named_features(image, levels=4, mask=None, offset=(0, 1), **options):
    """Return all features at `offset` by name. `value_range` defaults to (0, `levels`)."""
    options.setdefault("value_range", (0, levels))
    result = gputex.tile_features(
        image, Haralick("all", levels, offsets=[offset], **options), mask=mask
    )
    return dict(zip(result.names, result.values[0].tolist(), strict=True))


def count_horizontal_pairs(image, **options):
    return gputex.cooccurrence(image, 4, [(0, 1)], **options).sum()


def test_level_zero_is_not_treated_as_background(backend):
    image = np.array([[10, 200, 10]], np.uint16)
    assert count_horizontal_pairs(image, value_range=(0, 256)) == 2
    assert compute_named_features(image, value_range=(0, 256))["contrast"] == 9


def test_fractional_values_are_not_truncated_before_quantization(backend):
    assert compute_named_features([[0.1, 0.3, 0.6, 0.9]], value_range=(0, 1))["contrast"] == 1


def test_negative_row_offset_pairs_pixel_with_previous_row(backend):
    assert compute_named_features(np.eye(3), offset=(1, 1))["contrast"] == 0
    assert compute_named_features(np.eye(3), offset=(-1, 1))["contrast"] == 0.5


def test_similarly_named_features_have_distinct_formulas(backend):
    actual = compute_named_features([[0, 2, 0]])
    names = ["asm", "energy", "homogeneity", "inverse_difference"]
    assert_allclose([actual[name] for name in names], [0.5, 0.5**0.5, 0.2, 1 / 3], rtol=1e-6)


def test_difference_variance_is_variance_of_absolute_differences(backend):
    assert compute_named_features([[0, 0, 2]] * 3)["difference_variance"] == pytest.approx(1)


def test_nan_and_masked_array_pixels_are_excluded(backend):
    image = [[0, 1, 0, np.nan]]
    assert count_horizontal_pairs(image, value_range=(0, 4)) == 2
    assert compute_named_features(image)["contrast"] == 1
    assert compute_named_features(np.ma.masked_equal([[0, 1, 0, 3]], 3))["contrast"] == 1


def test_masked_pixels_inside_concave_object_are_excluded(backend):
    image = np.array([[1, 1, 9], [1, 9, 9], [1, 1, 9]])
    assert compute_named_features(image, mask=image == 1)["contrast"] == 0


@pytest.mark.parametrize("value_range", [(0, 4), "auto", "each"])
def test_all_nan_tile_produces_nan_features(backend, value_range):
    assert np.isnan(
        list(compute_named_features(np.full((5, 5), np.nan), value_range=value_range).values())
    ).all()


def test_constant_tile_has_defined_feature_values(backend):
    actual = compute_named_features(np.full((4, 4), 3))
    names = ["correlation", "contrast", "asm", "entropy", "mcc", "imc1", "imc2", "sum_kurtosis"]
    assert [actual[name] for name in names] == [1, 0, 1, 0, 1, 0, 0, 0]


def test_direction_without_valid_pairs_produces_nan(backend):
    image = np.array([[1, 2], [0, 0]])
    family = Haralick(["contrast"], 4, directions="each", value_range=(0, 4))
    assert_array_equal(
        gputex.tile_features(image, family, mask=image > 0).values, [[1, np.nan, np.nan, np.nan]]
    )


def test_correlation_of_nearly_constant_tiles_is_within_unit_range(backend):
    tiles = np.full((25, 25), 255, np.uint8) - np.eye(25, dtype=np.uint8)
    values = gputex.tile_features(
        tiles.reshape(25, 5, 5), Haralick(["correlation"], 256, directions="each")
    ).values
    assert (abs(values) <= 1).all()


def test_variance_of_high_levels_avoids_float32_cancellation(backend):
    actual = compute_named_features(np.tile(np.array([254, 255], np.uint8), (64, 32)), 256)
    assert_allclose([actual["variance"], actual["correlation"]], [0.25, -1], rtol=1e-6)


def test_tile_count_may_exceed_65535(backend, rng):
    tiles = rng.integers(0, 2, (65_540, 1, 2), np.uint8) * 255
    actual = gputex.tile_features(tiles, Haralick(["contrast"], 9, offsets=[(0, 1)])).values
    assert_array_equal(actual[:, 0], 64 * (tiles[:, 0, 0] != tiles[:, 0, 1]))
