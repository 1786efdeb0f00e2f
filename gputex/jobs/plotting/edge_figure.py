"""Draw the stages of edge separation for one image, as in figures 1 to 7 of Kjell & Dyer."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gputex.domains.edge_stages import EdgeStages, edge_stages
from gputex.errors import InputError
from gputex.families.edges import EdgeSeparation
from gputex.io.entries import InputEntry
from gputex.io.formats.base import ReadOptions, wrap_read_errors
from gputex.io.writers.atomic import write_figure
from gputex.jobs.reading.scene_reader import open_scene

# Opposite orientations get a dark and a light shade of one hue.
_ORIENTATION_COLORS = (
    "#b2182b",
    "#8c510a",
    "#08306b",
    "#00602d",
    "#f4608b",
    "#e69f00",
    "#3d9be0",
    "#4cbb47",
)


def draw_edges(
    image_path: Path,
    figure_path: Path,
    family: EdgeSeparation,
    degrees: int,
    crop_size: int,
    read_options: ReadOptions,
) -> EdgeStages:
    """Draw and return the edge stages of the full image, cropping panels to `crop_size` pixels."""
    angle_step = 360 // family.edge_method.orientation_count
    if degrees not in range(0, 360, angle_step):
        raise InputError(
            f"--orientation must be a multiple of {angle_step} below 360, got {degrees}."
        )
    image = _read_gray_image(image_path, read_options)
    try:
        stages = edge_stages(image, family)
    except InputError as error:
        raise InputError(f"{image_path}: {error}") from None
    crop = (
        ...,
        *(
            slice(max(0, size - crop_size) // 2, max(0, size - crop_size) // 2 + crop_size)
            for size in image.shape
        ),
    )
    colors = np.array([to_rgb(color) for color in _ORIENTATION_COLORS[:: angle_step // 45]])

    figure = Figure(figsize=(16, 9.4), dpi=120, layout="compressed")
    *stage_axes, matrix_axes = figure.subplots(2, 4).flat
    for axes, (title, pixels) in zip(
        stage_axes, _render_stages(image, stages, crop, colors, degrees // angle_step), strict=True
    ):
        axes.imshow(pixels, cmap="gray", interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
    _draw_separation_matrix(matrix_axes, stages.separation, angle_step)
    legend_handles = [
        Line2D([], [], color=color, linewidth=4, label=f"{orientation_index * angle_step}°")
        for orientation_index, color in enumerate(colors)
    ]
    title = "Direction along the edge, counterclockwise from east, with the bright side on the left"
    figure.legend(
        handles=legend_handles, loc="outside lower center", ncols=8, frameon=False, title=title
    )
    write_figure(figure_path, figure)
    return stages


def _read_gray_image(path: Path, options: ReadOptions) -> np.ndarray:
    with ExitStack() as resources, wrap_read_errors(path):
        pixels, valid = open_scene(InputEntry(str(path)), resources, options).read_all()
    gray = pixels[..., 0] if pixels.shape[2] == 1 else pixels.mean(axis=2)
    gray = gray if pixels.dtype.kind == "f" else gray.round().astype(pixels.dtype)
    return gray if valid is None else np.ma.array(gray, mask=~valid.all(axis=2))


def _render_stages(
    image: Any, stages: EdgeStages, crop: Any, colors: np.ndarray, orientation_index: int
) -> list[Any]:
    smoothed = stages.smoothed[crop]
    filled = stages.filled[crop]
    selected = slice(orientation_index, orientation_index + 1)
    responses = smoothed  # in the alternate method, the template responses are the maps
    if len(colors) == 8:
        responses = stages.magnitude[crop] * (
            stages.orientation[crop] == np.arange(8)[:, None, None]
        )
    row_count, column_count = filled.shape[1:]
    crop_suffix = (
        ""
        if (row_count, column_count) == image.shape
        else f", central {row_count} x {column_count}"
    )
    return [
        (f"1. Image{crop_suffix}", image[crop]),
        ("2. Edge magnitude", _colorize_orientations(responses, colors)),
        (
            f"3. Edges at {orientation_index * 360 // len(colors)}°",
            _colorize_orientations(responses[selected], colors[selected]),
        ),
        (
            "4. Smoothed" if len(colors) == 8 else "4. Not smoothed",
            _colorize_orientations(smoothed[selected], colors[selected]),
        ),
        ("5. Thinned", _colorize_orientations(stages.thinned[crop][selected], colors[selected])),
        ("6. Gaps filled", _colorize_orientations(filled[selected], colors[selected])),
        (
            "7. All segments, shaded by strength",
            _colorize_orientations(filled * smoothed.clip(1), colors),
        ),
    ]


def _colorize_orientations(strengths: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return an RGB image with each pixel in the color of its strongest orientation, on white."""
    max_strengths = strengths.max(axis=0).astype(float)
    saturation_strength = (
        np.percentile(max_strengths[max_strengths > 0], 75) if max_strengths.any() else 1
    )
    opacity = np.minimum(max_strengths / saturation_strength, 1)
    return 1 - opacity[..., None] * (1 - colors[strengths.argmax(axis=0)])


def _draw_separation_matrix(axes: Any, separation: np.ndarray, angle_step: int) -> None:
    defined_values = separation[~np.isnan(separation)]
    max_value = max(2, defined_values.max(initial=0))
    axes.imshow(separation, cmap="YlOrBr", vmin=1, vmax=max_value)
    for (source, target), value in np.ndenumerate(separation):
        color = "white" if value > 1 + 0.6 * (max_value - 1) else "black"
        text = "none" if np.isnan(value) else f"{value:.1f}" if value < 100 else f"{value:.0f}"
        axes.text(target, source, text, ha="center", va="center", color=color, fontsize=9)
    ticks = range(len(separation))
    tick_labels = [f"{degrees}°" for degrees in range(0, 360, angle_step)]
    axes.set(xticks=ticks, yticks=ticks, xticklabels=tick_labels, yticklabels=tick_labels)
    axes.set(title="Mean separation, full image", xlabel="to edges at", ylabel="from edges at")
