"""The `groups` and `sample_weight` parameters of fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gputex import InputError, KernelClassifier, TextureClassifier


def create_grouped_table(rng, group_count):
    """Return rows of two classes. Each group has an offset per class that does not generalize."""
    labels, groups = np.tile(np.repeat([0, 1], 15), group_count), np.arange(group_count).repeat(30)
    offsets = rng.normal(size=(group_count, 2, 6))[groups, labels]
    return 0.5 * labels[:, None] + offsets + rng.normal(0, 0.3, offsets.shape), labels, groups


def test_groups_select_a_larger_ridge_and_calibrate_for_new_groups(rng):
    table, labels, groups = create_grouped_table(rng, 20)
    test_table, test_labels, _ = create_grouped_table(rng, 200)
    ungrouped, grouped = (
        KernelClassifier(ridge="auto").fit(table, labels, ids) for ids in (None, groups)
    )
    assert ungrouped.ridge_ == 0.01 < grouped.ridge_
    assert grouped.score(test_table, test_labels) > ungrouped.score(test_table, test_labels)
    overconfidence = [
        model.predict_proba(test_table).max(axis=1).mean() - model.score(test_table, test_labels)
        for model in (ungrouped, grouped)
    ]
    assert overconfidence[0] > 0.2
    assert abs(overconfidence[1]) < 0.1


def test_selected_ridge_gives_the_model_of_that_fixed_ridge(backend, rng):
    table, labels, groups = create_grouped_table(rng, 6)
    selected = KernelClassifier(ridge="auto").fit(table, labels, groups)
    fixed = KernelClassifier(ridge=selected.ridge_).fit(table, labels, groups)
    assert_allclose(selected.predict_proba(table), fixed.predict_proba(table), atol=1e-4)


def test_zero_weight_equals_removing_the_tile(texture_tiles, rng):
    tiles, labels, test_tiles, _ = texture_tiles
    is_retained = rng.random(len(tiles)) < 0.7
    weighted = TextureClassifier().fit(tiles, labels, sample_weight=5.0 * is_retained)
    reduced = TextureClassifier().fit(tiles[is_retained], labels[is_retained])
    assert_allclose(
        weighted.predict_proba(test_tiles), reduced.predict_proba(test_tiles), atol=1e-6
    )


def test_larger_weight_resolves_conflicting_labels(texture_tiles):
    tiles, labels = texture_tiles[:2]
    is_brick = labels == "brick"
    tiles, labels = np.r_[tiles, tiles[is_brick]], np.r_[labels, ["wall"] * is_brick.sum()]
    for heavy_label in ("brick", "wall"):
        weights = np.where(labels == heavy_label, 5, 1)
        model = TextureClassifier().fit(tiles, labels, sample_weight=weights)
        assert_array_equal(model.predict(tiles[:5]), heavy_label)


def test_unsupported_weights_are_rejected(texture_tiles):
    tiles, labels = texture_tiles[:2]
    with pytest.raises(InputError, match="0 for every tile of class 'brick'"):
        TextureClassifier().fit(tiles, labels, sample_weight=1.0 * (labels != "brick"))
    with pytest.raises(InputError, match="FisherClassifier does not support unequal"):
        TextureClassifier(classifier="fisher").fit(
            tiles, labels, sample_weight=1 + np.arange(len(tiles))
        )
