"""Fit the novelty of a classifier, with the feature selection that makes it robust."""

import numpy as np

from gputex.backends.protocols.classifiers import FeatureScaling
from gputex.classifiers.novelty import ColumnRoles, NoveltyStatistics, fit_novelty
from gputex.classifiers.row_metadata import RowMetadata
from gputex.domains.extractor import Extractor
from gputex.families import PairCounts
from gputex.models.input_checks import TileSizes
from gputex.models.outlier_rules import add_outlier_rules

_COLOR_FEATURES = ("mean", "quantile")
_ARTIFACT_SENSITIVE_FEATURES = ("correlation", "homogeneity", "quantile_log_gap")
_FINEST_LEVEL_SUFFIX = "_level0"


def fit_classifier_novelty(
    extractor: Extractor,
    table: np.ndarray,
    class_indices: np.ndarray,
    scaling: FeatureScaling,
    tile_sizes: TileSizes,
    metadata: RowMetadata,
) -> NoveltyStatistics | None:
    """Fit the novelty and its outlier rules to the unscaled `table`.

    A table of pair counts has no novelty: counts depend on the tile size, and a histogram model
    accepts tiles of any size.
    """
    if all(isinstance(family, PairCounts) for family in extractor.families):
        return None
    novelty = fit_novelty(
        table,
        class_indices,
        scaling,
        metadata.source_rows,
        metadata.get_holdout_ids(),
        _assign_column_roles(extractor, table),
    )
    original_count = metadata.count_originals(len(table))
    return add_outlier_rules(novelty, extractor, table, tile_sizes.most_common, original_count)


def _assign_column_roles(extractor: Extractor, table: np.ndarray) -> ColumnRoles:
    """Exclude the features that JPEG or requantization changes in smooth tiles, if most remain.

    The brightness of gray tiles varies with the illumination, so it does not count as color.
    """
    is_excluded = np.array(
        [
            column.feature in _ARTIFACT_SENSITIVE_FEATURES
            or column.suffix.endswith(_FINEST_LEVEL_SUFFIX)
            for column in extractor.columns
        ]
    )
    is_defined = ~np.isnan(np.fmax.reduce(table, axis=0))  # NaN for a too small pyramid level
    if 2 * np.sum(is_defined & is_excluded) > is_defined.sum():
        is_excluded[:] = False
    has_color = len(extractor.preprocessing.get_channel_indices(extractor.pixel_format)) > 1
    return ColumnRoles(is_excluded, np.isin(extractor.features, _COLOR_FEATURES) & has_color)
