"""The fitted steps between tiles and an estimator, with the checks on their input."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from gputex.backends.base import Array
from gputex.backends.protocols.classifiers import TileValidity
from gputex.domains.extractor import Extractor
from gputex.families import Family
from gputex.inputs.tile_sources import Chunk, TileSource
from gputex.models.input_checks import check_scale
from gputex.models.scaling import Scaler, ScalingConfig
from gputex.quantization.preprocessing import Preprocessing


@dataclass(frozen=True, eq=False)
class FeaturePipeline:
    """A fitted extractor and scaler. Scorers apply the scaler, fused with their own transform."""

    extractor: Extractor
    scaler: Scaler
    min_valid: float
    """The minimum fraction of valid pixels in a valid tile."""

    @classmethod
    def fit(
        cls, families: Sequence[Family], preprocessing: Preprocessing, tiles: TileSource
    ) -> Self:
        """Fit the value ranges to `tiles`. The scaler is the identity, and `min_valid` is 0."""
        extractor = Extractor.fit(families, tiles, preprocessing, is_training=True)
        return cls(
            extractor,
            Scaler.create_identity(ScalingConfig(standardize=False), extractor.features),
            0,
        )

    def check_input(self, first_batch: TileSource, sample: Iterable[TileSource]) -> None:
        """Raise InputError if the dtype, channel count or value scale differs from training."""
        self.extractor.check_pixel_format(first_batch.pixel_format)
        check_scale(self.extractor, sample)

    def get_validity(self, chunk: Chunk, table: Array) -> TileValidity:
        return get_tile_validity(self.extractor.preprocessing, self.min_valid, chunk, table)


def get_tile_validity(
    preprocessing: Preprocessing, min_valid: float, chunk: Chunk, table: Array
) -> TileValidity:
    """Return the kernel arguments that determine which tiles of `chunk` are valid."""
    channels = tuple(preprocessing.channels or range(chunk.pixels.shape[1]))
    return TileValidity(table, chunk.valid, chunk.areas, channels, min_valid)
