"""Fit a one-class model, whose labels are "normal" and "anomaly"."""

import numpy as np

from gputex.classifiers.novelty import MIN_HELD_OUT_COUNT, fit_novelty
from gputex.classifiers.one_class import OneClassEstimator
from gputex.domains.extractor import Extractor
from gputex.errors import InputError
from gputex.models.feature_pipeline import FeaturePipeline
from gputex.models.input_checks import TileSizes
from gputex.models.model import Model
from gputex.models.outlier_rules import add_outlier_rules
from gputex.models.recipe import Recipe
from gputex.models.scaling import Scaler


def fit_one_class_model(
    recipe: Recipe,
    extractor: Extractor,
    table: np.ndarray,
    tile_sizes: TileSizes,
    groups: np.ndarray | None,
) -> Model:
    """Fit the novelty to the unscaled `table` of normal tiles, without augmented copies."""
    if len(table) < MIN_HELD_OUT_COUNT:
        raise InputError(
            f"One-class training requires at least {MIN_HELD_OUT_COUNT} tiles with enough valid "
            f"pixels, got {len(table)}. Add images, or split them into tiles (--tile)."
        )
    scaler = Scaler.create_identity(recipe.scaling, extractor.features)
    novelty = fit_novelty(table, np.zeros(len(table), np.int64), scaler.parameters, groups=groups)
    return Model(
        recipe.replace_components(augment=False),
        FeaturePipeline(extractor, scaler, recipe.min_valid),
        OneClassEstimator(),
        tile_sizes,
        novelty=add_outlier_rules(novelty, extractor, table, tile_sizes.most_common),
    )
