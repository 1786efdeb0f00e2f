"""Compare the grid of a mask or label file with the grid of its image."""

from itertools import product

import numpy as np

from gputex.io.image_metadata import Grid
from gputex.io.rasters import UnreadableFileError

_MIN_MASK_REDUCTION = 1.4  # a mask of nearly the size of its image is probably cropped
_MAX_VOXEL_DISPLACEMENT = 0.25  # exceeds the float32 rounding of a NIfTI quaternion


def check_same_grid(image_grid: Grid, other_grid: Grid) -> None:
    """Raise `UnreadableFileError` unless `other_grid`, of a mask or labels, is `image_grid`.

    Every command calls this function for each pair of an image and its mask or labels.
    """
    if other_grid.shape != image_grid.shape:
        sizes = (" x ".join(map(str, grid.shape)) for grid in (other_grid, image_grid))
        difference = "its size is {}, expected {}".format(*sizes)
    elif (
        image_grid.georeference
        and other_grid.georeference
        and not image_grid.georeference.has_same_grid(other_grid.georeference)
    ):
        difference = "its position or CRS differs"
    elif not _has_same_affine(image_grid, other_grid):
        raise UnreadableFileError(
            "it has a different grid than the image: its affine transform differs; resample it by "
            "nearest neighbor, for example with nibabel.processing.resample_from_to and order=0"
        )
    else:
        return
    raise UnreadableFileError(
        f"it has a different grid than the image: {difference}; resample it by nearest neighbor, "
        "for example with rio warp --like"
    )


def reduce_grid(grid: Grid, mask_shape: tuple[int, ...]) -> Grid:
    """Return `grid` at the resolution of a mask, if `mask_shape` is a reduction of its shape.

    Each side of the mask may have been rounded in either direction.
    """
    sides = list(zip(grid.shape, mask_shape, strict=True))
    min_factor = max(side / (mask_side + 1) for side, mask_side in sides)
    max_factor = min(side / max(mask_side - 1, 1e-9) for side, mask_side in sides)
    is_reduced = all(side >= _MIN_MASK_REDUCTION * mask_side for side, mask_side in sides)
    if not (is_reduced and min_factor < max_factor) or grid.affine is not None:
        return grid
    return Grid(mask_shape, grid.georeference and grid.georeference.resize(mask_shape))


def _has_same_affine(grid: Grid, other_grid: Grid) -> bool:
    """Return whether the corners of two volumes coincide, relative to the smallest voxel side."""
    if grid.affine is None or other_grid.affine is None:
        return True
    sides = (*grid.shape[::-1], 1)[:3]
    corners = np.array([(*corner, 1) for corner in product(*((0, side) for side in sides))])
    displacements = np.linalg.norm(corners @ (grid.affine - other_grid.affine)[:3].T, axis=1)
    voxel_sides = np.linalg.norm(grid.affine[:3, :3], axis=0)
    return bool(displacements.max() <= _MAX_VOXEL_DISPLACEMENT * voxel_sides.min())
