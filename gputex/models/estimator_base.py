"""The base class of the estimators that fit a recipe and are saved as model files."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self
from weakref import WeakSet

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gputex.domains.blocks import create_scene_sampler
from gputex.domains.dask_arrays import OutputSpec, apply_to_tiles, get_lazy_pixel_format
from gputex.errors import InputError
from gputex.families import Family
from gputex.inputs.tile_sources import ArrayTileSource, TileSource
from gputex.inputs.validation import open_image
from gputex.models.input_checks import check_scale
from gputex.models.input_shift import MIN_SAMPLE_SIZE, check_model_input, run_shift_test
from gputex.models.model import Model
from gputex.models.model_file import write_model
from gputex.models.recipe import Recipe
from gputex.models.transformer import ImageEstimator
from gputex.quantization.sampling import create_tile_sampler
from gputex.validation import parse_toml

_MIN_LARGE_CALL_SIZE = 256
_tested_models: WeakSet[Model] = WeakSet()


class RecipeEstimator(ImageEstimator, ABC):
    """An image estimator that fits a recipe and can be saved as a model file."""

    model_: Model
    allow_shift = False

    @abstractmethod
    def _create_recipe(self) -> Recipe: ...

    def _get_families(self) -> list[Family]:
        return list(self._create_recipe().families)

    @classmethod
    def _from_recipe(cls, recipe: Recipe) -> Self:
        """Return an unfitted estimator whose parameters reproduce `recipe`."""
        return cls(recipe=parse_toml(recipe.to_toml().encode()))

    @contextmanager
    def _open_validated_tiles(
        self, X: Any, mask: Any, channel_axis: int | None, tests_shift: bool = True
    ) -> Iterator[TileSource]:
        if not hasattr(self, "model_"):  # check_is_fitted is slow relative to predicting one tile
            check_is_fitted(self)
        model = self.model_
        with self._open_tiles(X, mask, channel_axis) as tiles:
            model.extractor.check_pixel_format(tiles.pixel_format)
            if not self.allow_shift and not (
                tests_shift and _run_shift_test_unless_exempt(model, tiles)
            ):
                check_scale(model.extractor, [tiles])
            model.warn_if_sizes_differ(tiles.count_sizes())
            yield tiles

    @contextmanager
    def _open_validated_scene(
        self, image: Any, mask: Any, channel_axis: int | None
    ) -> Iterator[ArrayTileSource]:
        check_is_fitted(self)
        with self._open_image(image, mask, channel_axis) as scene:
            sampler = create_scene_sampler(scene)
            check_model_input(
                self.model_, scene.pixel_format, sampler, self.allow_shift, is_scene=True
            )
            yield scene

    def _open_image(
        self, image: Any, mask: Any, channel_axis: int | None
    ) -> AbstractContextManager[ArrayTileSource]:
        # self.channel_axis includes the batch axis, which a single image does not have.
        if channel_axis is None and self.channel_axis is not None:
            channel_axis = -1 if self.channel_axis in (-1, 2, 3) else 0
        return open_image(image, mask, channel_axis)

    def compute_novelty(self, X: Any, *, mask: Any = None, channel_axis: int | None = None) -> Any:
        """Compute how far each tile is from the training tiles. This skips the input shift test.

        Parameters
        ----------
        X : array or list of arrays
            Tiles, in any form that :func:`tile_features` accepts.
        mask : array, optional
            True where a pixel is valid; see :func:`tile_features`.
        channel_axis : int, optional
            Channel axis of the input. It overrides the constructor parameter.

        Returns
        -------
        novelty : (tile_count,) float32 array
            The Mahalanobis distance to the nearest class mean, divided by a threshold that few
            held-out tiles exceed. A tile with too few valid pixels has NaN.
        """
        with self._open_validated_tiles(X, mask, channel_axis, tests_shift=False) as tiles:
            if self.model_.novelty is None:
                raise InputError(
                    "The model has no novelty statistics: it is a histogram model, has format 1, "
                    "or had too few training tiles. Fit a TextureClassifier to several tiles per "
                    "class."
                )
            return apply_to_tiles(self.model_.compute_novelty, tiles, OutputSpec(np.float32))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file for :func:`load_model` and ``gputex classify``.

        Parameters
        ----------
        path : str or path-like
            Output file. It is written atomically.
        """
        check_is_fitted(self)
        write_model(path, self.model_, self.channel_axis)


def _run_shift_test_unless_exempt(model: Model, tiles: TileSource) -> bool:
    """Return the result of `run_shift_test`, or False if this call is exempt from the test.

    The test would dominate a small call and synchronize the device, so such calls are tested only
    until the first one has passed. Dask input is not computed.
    """
    is_large_call = tiles.item_count >= _MIN_LARGE_CALL_SIZE and not tiles.is_on_device
    if tiles.item_count < MIN_SAMPLE_SIZE or (model in _tested_models and not is_large_call):
        return False
    if get_lazy_pixel_format(tiles):
        return False
    if isinstance(tiles, ArrayTileSource) and tiles.storage_chunk_shape[0] > 1:
        tiles = tiles.take(slice(_MIN_LARGE_CALL_SIZE))  # a random sample decodes many chunks
    is_accepted = run_shift_test(
        model, create_tile_sampler(tiles), enlarges_sample=model not in _tested_models
    )
    if is_accepted:
        _tested_models.add(model)
    return is_accepted
