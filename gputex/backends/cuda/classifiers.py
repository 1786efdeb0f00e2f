"""Launches the kernels in kernels/classifiers/ that compute predictions from a feature table."""

from typing import Any

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array
from gputex.backends.cuda.compiler import (
    C_TYPES,
    launch_for_each,
    launch_kernel,
    load_kernel,
    upload_constant,
)
from gputex.backends.cuda.integer_matmul import (
    multiply_integer_matrices as multiply_integer_matrices,
)
from gputex.backends.cuda.kernel_constants import PRODUCT_THREAD_COUNT, WARP_SIZE
from gputex.backends.cuda.neighbors import find_nearest_neighbors as find_nearest_neighbors
from gputex.backends.protocols.classifiers import (
    DIRECTION_COUNT,
    MAX_NOVELTY_COLUMN_COUNT,
    FeatureScaling,
    InputTransform,
    NoveltyParameters,
    PredictionFormat,
    RbfParameters,
    TableFunction,
    TileValidity,
)

_FLOAT64 = np.dtype(np.float64)
_PRODUCT_TILE_BYTES = 512  # one side of a block's output tile: 128 float32 or 64 float64 values
_STAGE_DEPTH = 16
_RBF_THREAD_COUNT = 128
_ROWS_PER_WARP = 4
_CLASSES_PER_WARP = 10
_NOVELTY_ROWS_PER_BLOCK = 16
_NOVELTY_COLUMNS_PER_THREAD = 4
_PREDICTION_THREAD_COUNT = 128
_MAX_THREADS_PER_TILE = 512
_MASK_BYTES_PER_THREAD = 1024


def upload_parameters(*arrays: Any) -> list[Array]:
    device_arrays = [
        None if array is None else cupy.asarray(np.ascontiguousarray(array)) for array in arrays
    ]
    cupy.cuda.get_current_stream().synchronize()
    return device_arrays


def create_transform(scaling: FeatureScaling, transform: InputTransform) -> TableFunction:
    return _create_padded_transform(scaling, transform, _FLOAT64, len(transform.center))


def create_projection(
    scaling: FeatureScaling, transform: InputTransform, matrix: np.ndarray
) -> TableFunction:
    (padded_matrix,) = upload_parameters(_pad_matrix([matrix], _FLOAT64))
    transform_table = _create_padded_transform(scaling, transform, _FLOAT64, len(padded_matrix))
    return lambda table: _multiply_matrices(transform_table(table), padded_matrix)


def create_distance_scorer(means: np.ndarray, intercepts: np.ndarray) -> TableFunction:
    class_count, feature_count = means.shape
    parameters = upload_parameters(
        np.asarray(means, np.float64), np.asarray(intercepts, np.float64)
    )
    return _create_class_scorer(
        "compute_distance_scores", class_count, WARP_SIZE, feature_count, *parameters
    )


def create_pairwise_voter(thresholds: np.ndarray, class_count: int) -> TableFunction:
    parameters = upload_parameters(np.asarray(thresholds, np.float64))
    return _create_class_scorer("count_pairwise_votes", class_count, 1, *parameters)


def create_neighbor_voter(
    sample_classes: np.ndarray, bonuses: np.ndarray, class_count: int
) -> TableFunction:
    parameters = upload_parameters(sample_classes.astype(np.int32), bonuses)
    return _create_class_scorer("count_neighbor_votes", class_count, 1, *parameters)


def create_rbf_scorer(scaling: FeatureScaling, parameters: RbfParameters) -> TableFunction:
    dtype = np.dtype(np.float32 if parameters.allows_float32 else np.float64)
    (landmark_count, class_count), axis_count = parameters.weights.shape, parameters.axes.shape[1]
    host_matrix = _pad_matrix(
        [parameters.landmarks.T, parameters.directions, parameters.axes], dtype
    )
    group_count = divide_up(class_count, _CLASSES_PER_WARP)
    host_weights = np.zeros((group_count * _CLASSES_PER_WARP, landmark_count))
    host_weights[:class_count] = parameters.weights.T
    matrix, *expansion = upload_parameters(
        host_matrix, parameters.coordinates, parameters.offsets, host_weights, parameters.intercepts
    )
    depth, column_count = host_matrix.shape
    transform_table = _create_padded_transform(scaling, parameters.transform, dtype, depth)
    rbf_kernel = _load_score_kernel("compute_rbf_scores", dtype)
    rows_per_block = _RBF_THREAD_COUNT // WARP_SIZE * _ROWS_PER_WARP

    def compute_scores(table: Array) -> Array:
        values, row_count = transform_table(table), len(table)
        products = _multiply_matrices(values, matrix)
        scores = cupy.empty((row_count, class_count), np.float64)
        launch_kernel(
            rbf_kernel,
            divide_up(row_count, rows_per_block) * group_count,
            _RBF_THREAD_COUNT,
            *(values, products, np.int64(row_count), depth, column_count),
            *(landmark_count, axis_count, class_count, *expansion, scores),
        )
        return scores

    return compute_scores


def create_novelty_scorer(scaling: FeatureScaling, parameters: NoveltyParameters) -> TableFunction:
    class_count, column_count = parameters.means.shape
    if column_count > MAX_NOVELTY_COLUMN_COUNT:
        raise ValueError(f"column_count is {column_count}, above {MAX_NOVELTY_COLUMN_COUNT}.")
    padding = -column_count % _NOVELTY_COLUMNS_PER_THREAD
    pitch, block_size = (
        column_count + padding,
        MAX_NOVELTY_COLUMN_COUNT // _NOVELTY_COLUMNS_PER_THREAD,
    )
    scaling_arguments = _upload_scaling(scaling)
    columns, whitening, means, limits, bounds = upload_parameters(
        parameters.columns.astype(np.int32),
        np.pad(np.triu(parameters.whitening).astype(np.float32), (0, padding)),
        parameters.means.astype(np.float32),
        parameters.constant_limits,
        parameters.bounds,
    )

    def compute_novelty(table: Array) -> Array:
        table, novelty = _convert_table(table), cupy.empty(len(table), np.float32)
        macros = (
            ("INPUT", C_TYPES[table.dtype.name]),
            ("ROWS_PER_BLOCK", _NOVELTY_ROWS_PER_BLOCK),
            ("BLOCK_SIZE", block_size),
        )
        launch_kernel(
            load_kernel("novelty", "compute_novelty", macros),
            divide_up(len(table), _NOVELTY_ROWS_PER_BLOCK),
            block_size,
            *(table, np.int64(len(table)), table.shape[1], *scaling_arguments),
            *(columns, column_count, pitch, whitening, means, class_count),
            *(limits, bounds, np.float32(parameters.outlier_novelty), novelty),
            shared_bytes=4 * _NOVELTY_ROWS_PER_BLOCK * pitch,
        )
        return novelty

    return compute_novelty


def compute_mean_costs(sums: Array, divisor: float) -> Array:
    class_count = sums.shape[1] - 1
    scores = cupy.empty((len(sums), class_count), np.float64)
    cost_kernel = load_kernel("predictions", "compute_mean_costs")
    launch_for_each(cost_kernel, scores.size, sums, class_count, np.float64(divisor), scores)
    return scores


def compute_predictions(
    scores: Array,
    output_format: PredictionFormat,
    validity: TileValidity | None,
    novelty: Array | None = None,
) -> Array:
    row_count, class_count = scores.shape
    has_index_column = output_format is PredictionFormat.INDEX_AND_PROBABILITIES
    indices = float32_output = float64_output = None
    if output_format is PredictionFormat.INDICES:
        output = indices = cupy.empty(row_count, np.int64)
    elif output_format is PredictionFormat.FLOAT64_PROBABILITIES:
        output = float64_output = cupy.empty(scores.shape, np.float64)
    else:
        column_count = has_index_column + class_count + (novelty is not None)
        output = float32_output = cupy.empty((row_count, column_count), np.float32)
    _launch_per_tile(
        "compute_predictions",
        row_count,
        validity,
        *(cupy.ascontiguousarray(scores), class_count, novelty),
        *(indices, float32_output, int(has_index_column), float64_output),
    )
    return output


def append_validity_column(validity: TileValidity) -> Array:
    table = cupy.ascontiguousarray(validity.table)
    output = cupy.empty((len(table), table.shape[1] + 1), table.dtype)
    validity = validity._replace(table=table)
    _launch_per_tile("append_validity_column", len(table), validity, table, output)
    return output


def _upload_scaling(scaling: FeatureScaling) -> tuple[Any, ...]:
    """Return the arguments for SCALING_PARAMETERS of feature_scaling.cuh."""
    is_logarithmic, mean, std = upload_parameters(
        scaling.is_logarithmic,
        *(
            None if array is None else np.asarray(array, np.float64)
            for array in (scaling.mean, scaling.std)
        ),
    )
    return is_logarithmic, np.float64(scaling.log_offset), mean, std, int(scaling.is_compressed)


def _convert_table(table: Array) -> Array:
    """Return `table` as a contiguous array with a dtype in C_TYPES."""
    return cupy.ascontiguousarray(table, table.dtype if table.dtype.name in C_TYPES else np.float64)


def _create_padded_transform(
    scaling: FeatureScaling, transform: InputTransform, dtype: np.dtype, column_count: int
) -> TableFunction:
    """Create a transform whose output has `dtype` and is zero-padded to `column_count`."""
    parameters = (
        *_upload_scaling(scaling),
        *upload_parameters(*(np.asarray(array, np.float64) for array in transform)),
    )

    def transform_table(table: Array) -> Array:
        table = _convert_table(table)
        macros = (("INPUT", C_TYPES[table.dtype.name]), ("REAL", C_TYPES[dtype.name]))
        values = cupy.empty((len(table), column_count), dtype)
        launch_for_each(
            load_kernel("feature_scaling", "scale_features", macros),
            len(table) * WARP_SIZE,
            *(table, table.shape[1], column_count, *parameters, values),
        )
        return values

    return transform_table


def _create_class_scorer(
    kernel_name: str, class_count: int, threads_per_score: int, *parameters: Any
) -> TableFunction:
    """Return a function that launches a kernel of class_reductions.cu on a contiguous table."""

    def compute_scores(table: Array) -> Array:
        scores = cupy.empty((len(table), class_count), np.float64)
        launch_for_each(
            load_kernel("class_reductions", kernel_name),
            scores.size * threads_per_score,
            *(table, table.shape[1], class_count, *parameters, scores),
        )
        return scores

    return compute_scores


def _pad_matrix(column_blocks: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Concatenate `column_blocks` into a zero-padded right operand of `_multiply_matrices`."""
    matrix = np.concatenate(column_blocks, axis=1, dtype=dtype)
    depth, column_count = matrix.shape
    tile_size = _PRODUCT_TILE_BYTES // dtype.itemsize
    return np.pad(matrix, [(0, -depth % _STAGE_DEPTH), (0, -column_count % tile_size)])


def _multiply_matrices(values: Array, matrix: Array) -> Array:
    row_count, (depth, column_count) = len(values), matrix.shape
    tile_size = _PRODUCT_TILE_BYTES // matrix.dtype.itemsize
    products = cupy.empty((row_count, column_count), matrix.dtype)
    launch_kernel(
        _load_score_kernel("multiply_matrices", matrix.dtype),
        divide_up(row_count, tile_size) * (column_count // tile_size),
        PRODUCT_THREAD_COUNT,
        *(values, matrix, np.int64(row_count), depth, column_count, products),
    )
    return products


def _load_score_kernel(name: str, dtype: np.dtype) -> Any:
    macros = (
        ("REAL", "float" if dtype == np.float32 else "double"),
        ("STAGE_DEPTH", _STAGE_DEPTH),
        ("DIRECTION_COUNT", DIRECTION_COUNT),
        ("ROWS_PER_WARP", _ROWS_PER_WARP),
        ("CLASSES_PER_WARP", _CLASSES_PER_WARP),
    )
    return load_kernel("class_scores", name, macros)


def _launch_per_tile(
    name: str, tile_count: int, validity: TileValidity | None, *arguments: Any
) -> None:
    """Launch a kernel whose parameters start with VALIDITY_PARAMETERS of predictions.cu."""
    float_table = mask = areas = channels = None
    feature_count = channel_count = selected_count = plane_size = area = 0
    min_valid, threads_per_tile = 0.0, WARP_SIZE
    if validity is not None:
        feature_count = validity.table.shape[1]
        if validity.table.dtype.kind == "f":
            float_table = cupy.ascontiguousarray(validity.table, np.float32)
    if validity is not None and validity.mask is not None:
        mask, min_valid = cupy.ascontiguousarray(validity.mask), validity.min_valid
        channels, selected_count = upload_constant(validity.channels), len(validity.channels)
        channel_count, plane_size = mask.shape[1], mask.shape[2] * mask.shape[3]
        if isinstance(validity.areas, cupy.ndarray):
            areas = cupy.ascontiguousarray(validity.areas, np.int64)
        else:
            area = validity.areas
        warp_count = divide_up(selected_count * plane_size, _MASK_BYTES_PER_THREAD * WARP_SIZE)
        threads_per_tile = min(warp_count * WARP_SIZE, _MAX_THREADS_PER_TILE)
    thread_count = _PREDICTION_THREAD_COUNT if threads_per_tile == WARP_SIZE else threads_per_tile
    launch_kernel(
        load_kernel("predictions", name),
        divide_up(tile_count * threads_per_tile, thread_count),
        thread_count,
        *(np.int64(tile_count), threads_per_tile, float_table, feature_count),
        *(mask, channel_count, np.int64(plane_size), channels, selected_count),
        *(areas, np.int64(area), np.float64(min_valid), *arguments),
    )
