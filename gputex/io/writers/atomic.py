"""Atomic file output, and validation of output paths."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import Any, BinaryIO

from gputex.errors import InputError

TEMPORARY_SUFFIX = ".unfinished"
_STALE_SIDECAR_SUFFIXES = (".msk", ".aux.xml", ".ovr")


def get_hidden_prefix(real_path: Path) -> str:
    """Return the prefix of the lock and temporary file names of `real_path`: short, and ASCII."""
    return f".gputex-{blake2b(os.fsencode(real_path.name), digest_size=8).hexdigest()}"


@contextmanager
def create_atomic_path(path: str | os.PathLike[str], is_durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the context exits without an exception."""
    real_path = Path(os.path.realpath(path))
    check_output_path(Path(path))
    temporary_path = real_path.with_name(
        f"{get_hidden_prefix(real_path)}.{secrets.token_hex(8)}{TEMPORARY_SUFFIX}"
    )
    try:
        yield temporary_path
        if is_durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(real_path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomic_file(path: str | os.PathLike[str], is_durable: bool = True) -> Iterator[BinaryIO]:
    with create_atomic_path(path, is_durable) as temporary_path, temporary_path.open("xb") as file:
        yield file


def write_figure(path: Path, figure: Any) -> None:
    with open_atomic_file(path) as file:
        figure.savefig(file, format="png")


def check_output(path: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
    """Raise `InputError` if `path` is unwritable, is an input, or exists without `overwrite`.

    The inputs are `inputs` and their dependencies, under any name. They are not iterated if
    writing `path` replaces no file.
    """
    check_output_path(path)
    sidecar_paths = list_stale_sidecars(path)
    replaced_paths = {
        file_id: replaced_path
        for replaced_path in (path, *sidecar_paths)
        if (file_id := _get_file_id(replaced_path))
    }
    if not replaced_paths:
        return
    # These modules import the decoders, which would delay --help.
    from gputex.io.formats import LISTED_SUFFIXES
    from gputex.io.formats.dependencies import list_dependencies

    for input_path in map(str, inputs):
        # There may be millions of listed images, whose only dependencies are sidecars.
        is_expanded = sidecar_paths or not input_path.lower().endswith(LISTED_SUFFIXES)
        for source in (input_path, *(list_dependencies(input_path) if is_expanded else ())):
            if replaced_path := replaced_paths.get(_get_file_id(source)):
                origin = "" if input_path == str(replaced_path) else f", read through {input_path}"
                raise InputError(
                    f"{replaced_path} is also an input{origin}. Choose another output path."
                )
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another output path, or pass --overwrite.")


def list_stale_sidecars(path: Path) -> list[Path]:
    """Return the paths to delete after writing `path`, because GDAL would apply them to it."""
    is_tiff = path.suffix.lower() in (".tif", ".tiff")
    return [Path(f"{path}{suffix}") for suffix in _STALE_SIDECAR_SUFFIXES if is_tiff]


def _get_file_id(path: str | Path) -> tuple[int, ...]:
    """Return the device and inode numbers of `path`, or an empty tuple if it does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_dev, status.st_ino


def check_figure_path(path: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"The name of the output figure must end in .png, got {path}.")
    check_output(path, overwrite, inputs)


def check_output_path(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a directory or a device. Pass the path of a regular file.")
    if not path.parent.is_dir():
        raise InputError(
            f"Cannot write {path}: the directory {path.parent} does not exist. Create it first."
        )
    if not os.access(path.parent, os.W_OK):
        raise InputError(
            f"Cannot write {path}: the directory {path.parent} is read-only. Choose another "
            "directory."
        )
