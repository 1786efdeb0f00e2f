"""Unser's classifier of histograms (eq. 34 to 36)."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend
from gputex.backends.protocols.classifiers import ClassifierKernels, FeatureScaling, TableFunction
from gputex.classifiers.base import ArrayReader, TableClassifier
from gputex.classifiers.calibration import fit_calibration
from gputex.classifiers.moments import iter_row_blocks
from gputex.errors import InputError
from gputex.families import Family, PairCounts
from gputex.validation import validate_integer

# Costs are fixed-point integers, so their sums are exact and equal on every backend.
_UNITS_PER_NAT = 1 << 20
_MAX_CALIBRATION_ROWS, _MAX_CALIBRATION_VALUES = 4096, 1 << 25


class LookupClassifier(TableClassifier):
    """Selects the class with the minimum sum of -log P over all pixel pairs.

    Each row concatenates histograms of `bin_count` bins. Summing a cost per pair (eq. 36) equals a
    weighted sum of the counts (eq. 35). The latter is used, because it requires one addition per
    pair instead of one per pair and class.
    """

    image_estimator_name = "HistogramClassifier"
    is_size_invariant = True
    accepts_scaling = False

    def __init__(self, bin_count: int = 63) -> None:
        self.bin_count = bin_count

    def check_parameters(self) -> None:
        validate_integer("bins", self.bin_count, 2)

    def adapt_to_families(self, families: Sequence[Family]) -> "LookupClassifier":
        if len(families) != 1 or not isinstance(families[0], PairCounts):
            family_names = ", ".join(type(family).__name__ for family in families)
            raise InputError(
                "The histogram classifier requires exactly one family, of kind 'pair_counts'; "
                f"got {family_names}."
            )
        return LookupClassifier(families[0].bin_count)

    def serialize_parameters(self) -> dict[str, Any]:
        return {"bins": self.bin_count}

    @classmethod
    def deserialize_parameters(cls, section: Mapping[str, Any]) -> Self:
        return cls(section["bins"])

    def serialize_arrays(self) -> dict[str, Any]:
        return {"costs_": self.costs_, "temperature_": self.temperature_}

    def deserialize_arrays(self, read_array: ArrayReader) -> None:
        self.costs_ = read_array("costs_", (len(self.classes_), self.n_features_in_))
        self.temperature_ = read_array("temperature_", ())

    def estimate_workspace_bytes(self) -> int:
        return 32 * (len(self.classes_) + 1)

    def get_pair_costs(self) -> np.ndarray:
        return np.vstack([self.costs_, np.ones(self.n_features_in_)]).astype(np.int32)

    def create_scorer(self, backend: Backend, scaling: FeatureScaling) -> TableFunction:
        """Return the scoring function, ignoring `scaling`. A row without pairs has NaN scores."""
        kernels = load_kernels(backend, ClassifierKernels)
        (weights,) = kernels.upload_parameters(self.get_pair_costs())
        divisor = -_UNITS_PER_NAT * float(self.temperature_)

        def compute_scores(counts: Array) -> Array:
            sums = kernels.multiply_integer_matrices(counts.astype(np.int32, copy=False), weights)
            return kernels.compute_mean_costs(sums, divisor)

        return compute_scores

    def _fit_encoded(self, table: np.ndarray, class_indices: np.ndarray) -> None:
        class_histograms = np.zeros((len(self.classes_), table.shape[1]), np.int64)
        for row_slice in iter_row_blocks(*table.shape):
            for class_index in np.unique(class_indices[row_slice]):
                class_histograms[class_index] += table[row_slice][
                    class_indices[row_slice] == class_index
                ].sum(axis=0, dtype=np.int64)
        self.costs_ = np.rint(self._compute_costs(class_histograms) * _UNITS_PER_NAT).astype(
            np.int32
        )
        self.temperature_ = self._fit_temperature(table, class_indices, class_histograms)

    def _compute_costs(self, class_histograms: np.ndarray) -> np.ndarray:
        # A pseudocount of 0.5 keeps the cost of an unobserved value finite.
        histograms = class_histograms.reshape(len(class_histograms), -1, self.bin_count) + 0.5
        return -np.log(histograms / histograms.sum(axis=2, keepdims=True)).reshape(
            class_histograms.shape
        )

    def _fit_temperature(
        self, table: np.ndarray, class_indices: np.ndarray, class_histograms: np.ndarray
    ) -> float:
        """Return the divisor of the mean cost per pair that minimizes the held-out log loss.

        Pairs are strongly correlated, so uncalibrated probabilities would all be 0 or 1.
        """
        sample_count = min(
            _MAX_CALIBRATION_ROWS, max(64, _MAX_CALIBRATION_VALUES // table.shape[1])
        )
        sample_rows = np.random.default_rng(0).permutation(len(table))[:sample_count]
        class_costs, class_counts = (
            self._compute_costs(class_histograms),
            np.bincount(class_indices),
        )
        mean_costs = np.empty((len(sample_rows), len(class_histograms)))
        for row_slice in iter_row_blocks(len(sample_rows), table.shape[1]):
            counts, block_classes = (
                table[sample_rows[row_slice]],
                class_indices[sample_rows[row_slice]],
            )
            costs = counts @ class_costs.T
            leave_one_out_histograms = class_histograms[block_classes] - counts * (
                class_counts[block_classes, None] > 1
            )
            costs[np.arange(len(block_classes)), block_classes] = (
                counts * self._compute_costs(leave_one_out_histograms)
            ).sum(axis=1)
            mean_costs[row_slice] = costs / np.maximum(counts.sum(axis=1, keepdims=True), 1)

        return fit_calibration(
            -mean_costs, class_indices[sample_rows], 1 / class_counts[class_indices[sample_rows]]
        )[0]
