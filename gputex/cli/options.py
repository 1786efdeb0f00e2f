"""The arguments and options that are common to multiple commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from gputex.cli.console import print_message
from gputex.cli.urls import parse_input_path as parse_input_path
from gputex.cli.urls import parse_local_path as parse_local_path
from gputex.config import config_context, get_config, resolve_thread_count

DataPath = Annotated[
    Path,
    Argument(
        parser=parse_input_path,
        metavar="DATA",
        help="A directory of class subdirectories, a CSV manifest of path,label or of "
        "path,annotations, a container (zip, tar, Parquet, HDF5, Zarr, .npz), a directory of "
        "containers, or a slide or scene if --labels is set.",
    ),
]
InputPaths = Annotated[
    list[Path],
    Argument(
        parser=parse_input_path,
        metavar="INPUT...",
        help="Image files, directories, .npy stacks, or containers (zip, tar, Parquet, HDF5, Zarr, "
        ".npz).",
    ),
]
DatasetName = Annotated[
    str | None,
    Option(
        "--dataset",
        metavar="NAME",
        help="The array, column or member suffix with the images, if a container has several.",
    ),
]
TablePath = Annotated[
    Path,
    Option(
        "--output",
        "-o",
        parser=parse_local_path,
        metavar="FILE",
        help="Output table: .csv or .parquet.",
    ),
]
FigurePath = Annotated[
    Path,
    Option("--output", "-o", parser=parse_local_path, metavar="FILE", help="Output figure: .png."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Recipe = Annotated[
    str | None,
    Option(
        "--recipe",
        "--config",
        metavar="NAME|FILE",
        help="A recipe file or a built-in recipe; 'gputex info' lists them. Default: standard.",
    ),
]
Tile = Annotated[int | None, Option(metavar="N", help="Split images into tiles of N x N pixels.")]
Stride = Annotated[
    int | None,
    Option(metavar="M", help="Offset between adjacent tiles, in pixels. Default: the tile size."),
]
ChannelAxis = Annotated[
    int | None,
    Option(metavar="AXIS", help="Channel axis of .npy files; 0 also reads TIFF pages as channels."),
]
Nodata = Annotated[
    float | None,
    Option(metavar="VALUE", help="Exclude pixels of this value, as if the file declared nodata."),
]
Alpha = Annotated[
    Literal["mask", "band"] | None,
    Option(
        metavar="mask|band",
        help="Read an alpha band as a mask or as data. Default: mask, unless that is ambiguous.",
    ),
]
ModelPath = Annotated[
    Path, Argument(parser=parse_input_path, metavar="MODEL", help="A model file from gputex train.")
]
ScenePath = Annotated[
    Path,
    Argument(
        parser=parse_local_path, metavar="SCENE", help="A GeoTIFF, another image, or a .npy file."
    ),
]
RasterPath = Annotated[
    Path,
    Option(
        "--output",
        "-o",
        parser=parse_local_path,
        metavar="FILE",
        help="Output raster: .tif or .npy.",
    ),
]
PreviewPath = Annotated[Path | None, Option(metavar="FILE", help="Also write a PNG preview.")]
Bands = Annotated[
    str | None,
    Option(metavar="1,2", help="Bands to use, numbered from 1 without alpha. Default: all."),
]
MaskPath = Annotated[
    Path | None,
    Option(
        parser=parse_local_path,
        metavar="FILE",
        help="Polygons, or a raster with the extent of the input at the same or a lower "
        "resolution. Pixels outside the polygons, or where the raster is 0, are excluded.",
    ),
]
LabelField = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The attribute with the class of each polygon. Default: classification, class, "
        "label, or the only attribute.",
    ),
]
Samples = Annotated[
    int | None,
    Option(metavar="N", help="For annotated scenes: number of windows per class. Default: 2000."),
]
Unlabelled = Annotated[
    int | None,
    Option(
        metavar="VALUE",
        help="For a label raster: the value of unlabeled pixels, in addition to nodata and "
        "negative values. Default: 0 if there are no such values.",
    ),
]
Level = Annotated[
    int | None,
    Option(metavar="N", help="Read this TIFF pyramid level without resampling; 0 is the largest."),
]
PixelSize = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="Resample to this pixel size, in micrometers or in the CRS unit of a scene. Default: "
        "that of the model, or the median of the training files.",
    ),
]
CoverEdges = Annotated[
    bool, Option("--cover-edges", help="Add tiles that are aligned to the right and bottom edges.")
]
SkipBlank = Annotated[
    bool, Option("--skip-blank", help="Skip tiles that are uniform or less than 50% valid.")
]
BlankSpread = Annotated[
    float | None,
    Option(
        metavar="S",
        help="Maximum standard deviation of a uniform tile. Default for 8-bit images: 3.",
    ),
]
GroupPattern = Annotated[
    str | None,
    Option(
        metavar="REGEX",
        help="Files whose names have the same match form a group, e.g. 'slide[0-9]+'. A group is "
        "held out as a whole.",
    ),
]
GroupColumn = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The manifest column that defines groups. Default: group, patient, slide or scene.",
    ),
]
NoGroups = Annotated[bool, Option("--no-groups", help="Hold out images, ignoring any groups.")]
NoSplits = Annotated[
    bool, Option("--no-splits", help="Use all images, ignoring train, valid and test splits.")
]
JsonPath = Annotated[
    Path | None, Option("--json", metavar="FILE", help="Also write the summary to a .json file.")
]
NoAugment = Annotated[
    bool, Option("--no-augment", help="Do not train on perturbed copies of the tiles.")
]
RejectThreshold = Annotated[
    float,
    Option(
        metavar="X",
        help="Maximum novelty of a labeled tile. 1 is fitted on held-out tiles; inf rejects none.",
    ),
]
AllowShift = Annotated[
    bool,
    Option(
        "--allow-shift",
        help="Skip the test for a changed channel order, polarity, value scale or resolution.",
    ),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Address of a Dask scheduler, e.g. tcp://host:8786.")
]
Backend = Annotated[
    str | None, Option(metavar="NAME", help="auto (cuda if a GPU is usable), cuda or numpy.")
]
Threads = Annotated[
    int | None,
    Option(metavar="N", help="Number of threads and decode processes. Default: one per core."),
]


@contextmanager
def lock_outputs(*paths: Path | None) -> Iterator[None]:
    from gputex.io.writers import output_lock  # importing filelock would delay --help

    with output_lock.lock_outputs(*paths):
        yield


@contextmanager
def activate_backend(backend: str | None, threads: int | None) -> Iterator[None]:
    """Resolve `backend` once for the duration of a command, and print its description."""
    with config_context(backend=backend, threads=threads):
        name, description = describe_backend()
        print_message(f"Backend: {description}")
        with config_context(**get_config() | {"backend": name}):
            yield


def describe_backend() -> tuple[str, str]:
    from gputex.backends import choose_backend, get_cuda_error

    settings = get_config()
    backend = choose_backend(settings["backend"])
    if backend.name == "cuda":
        return backend.name, f"cuda ({backend.description})"
    thread_count = resolve_thread_count(settings["threads"])
    unit = "thread" if thread_count == 1 else "threads"
    description = f"numpy ({backend.description}, {thread_count} {unit})"
    return backend.name, f"{description}, because {get_cuda_error()}" if settings[
        "backend"
    ] == "auto" else description
