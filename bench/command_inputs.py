"""Input files for `commands.py`. A file name contains its size, and existing files are reused."""

import io
import math
import os
import shutil
import tarfile
import zipfile
from contextlib import contextmanager
from functools import cached_property, partial

import cv2
import numpy as np
import tifffile

TILE_SIDE = 64
SEGMENT_SIDE = 256
TILES_PER_SEGMENT = (SEGMENT_SIDE // TILE_SIDE) ** 2
BLOCK_TILE_COUNT = 1000  # tiles per directory, and per write to a stack
SAMPLE_TILE_COUNT = 1024
SHARD_TILE_COUNT = 10_000


class InputGenerator:
    """Repeats a sample of the tiles in `data_directory`, writing with the processes of `pool`."""

    def __init__(self, data_directory, scratch_directory, pool):
        self.data_directory = data_directory
        self.scratch_directory = scratch_directory
        self.pool = pool

    @cached_property
    def tile_paths(self):
        paths = sorted(self.data_directory.glob("*/*.jpg"))
        if not paths:
            raise SystemExit(f"{self.data_directory} must contain class directories of .jpg files.")
        return [paths[i * len(paths) // SAMPLE_TILE_COUNT] for i in range(SAMPLE_TILE_COUNT)]

    @cached_property
    def tiles(self):
        """(SAMPLE_TILE_COUNT, 64, 64, 3) uint8, in RGB order."""
        tiles = [cv2.imread(str(path))[..., ::-1] for path in self.tile_paths]
        if shapes := {tile.shape for tile in tiles} - {(TILE_SIDE, TILE_SIDE, 3)}:
            raise SystemExit(f"Tiles in {self.data_directory} must be 64 x 64, got {shapes}.")
        return np.ascontiguousarray(tiles)

    @cached_property
    def mosaic(self):
        """(2048, 2048, 3) uint8: the sample as a grid of 32 x 32 tiles."""
        grid = self.tiles.reshape(32, 32, TILE_SIDE, TILE_SIDE, 3)
        return grid.swapaxes(1, 2).reshape(32 * TILE_SIDE, 32 * TILE_SIDE, 3)

    def create_files(self, suffix, tile_count):
        """Return a directory of subdirectories of `suffix` files, and the file count."""
        directory_count = math.ceil(tile_count / BLOCK_TILE_COUNT)
        path = self.scratch_directory / f"{suffix}-{directory_count * BLOCK_TILE_COUNT}"
        if not path.exists():
            if suffix == "jpg":
                contents = [tile_path.read_bytes() for tile_path in self.tile_paths]
            else:
                contents = [encode_image(f".{suffix}", tile) for tile in self.tiles]
            with stage_path(path) as staging_path:
                directories = [staging_path / f"{i:04}" for i in range(directory_count)]
                self.pool.map(partial(write_files, contents, suffix), directories)
        return path, directory_count * BLOCK_TILE_COUNT

    def create_shards(self, suffix, tile_count):
        """Return a directory of `suffix` shards of JPEG tiles, and the tile count."""
        shard_length = min(tile_count, SHARD_TILE_COUNT)
        shard_count = math.ceil(tile_count / shard_length)
        path = self.scratch_directory / f"{suffix}-{shard_count * shard_length}"
        if not path.exists():
            sample = [tile_path.read_bytes() for tile_path in self.tile_paths]
            contents = [sample[i % BLOCK_TILE_COUNT] for i in range(shard_length)]
            with stage_path(path) as staging_path:
                staging_path.mkdir()
                SHARD_WRITERS[suffix](first_path := staging_path / f"0000.{suffix}", contents)
                for index in range(1, shard_count):
                    shutil.copy(first_path, staging_path / f"{index:04}.{suffix}")
        return path, shard_count * shard_length

    def create_stack(self, tile_count):
        """Return a .npy file of shape (n, 64, 64, 3), and n."""
        block_count = math.ceil(tile_count / BLOCK_TILE_COUNT)
        shape = (block_count * BLOCK_TILE_COUNT, TILE_SIDE, TILE_SIDE, 3)
        path = self.scratch_directory / f"stack-{shape[0]}.npy"
        if not path.exists():
            block = self.tiles[:BLOCK_TILE_COUNT].tobytes()
            with stage_path(path) as staging_path:
                data_offset = np.lib.format.open_memmap(staging_path, "w+", np.uint8, shape).offset
                offsets = [data_offset + i * len(block) for i in range(block_count)]
                self.pool.map(partial(write_block, staging_path, block), offsets)
        return path, shape[0]

    def create_slide(self, tile_count):
        """Return a square TIFF file of JPEG segments, and its count of 64 x 64 tiles."""
        segments_per_side = math.ceil(math.sqrt(tile_count / TILES_PER_SEGMENT))
        side = segments_per_side * SEGMENT_SIDE
        path = self.scratch_directory / f"slide-{side}.tif"
        if not path.exists():
            segments = [
                encode_image(".jpg", segment, cv2.IMWRITE_JPEG_QUALITY, 80)
                for strip in np.vsplit(self.mosaic, len(self.mosaic) // SEGMENT_SIDE)
                for segment in np.hsplit(strip, len(self.mosaic) // SEGMENT_SIDE)
            ]
            with stage_path(path) as staging_path:
                tifffile.imwrite(
                    staging_path,
                    (segments[i % len(segments)] for i in range(segments_per_side**2)),
                    shape=(side, side, 3),
                    dtype=np.uint8,
                    tile=(SEGMENT_SIDE, SEGMENT_SIDE),
                    compression="jpeg",
                    photometric="ycbcr",
                    bigtiff=True,
                )
        return path, (side // TILE_SIDE) ** 2

    def create_scene(self, side):
        """Return an uncompressed, tiled, grayscale TIFF file, and its pixel count."""
        path = self.scratch_directory / f"scene-{side}.tif"
        if not path.exists():
            gray = cv2.cvtColor(self.mosaic, cv2.COLOR_RGB2GRAY)
            scene = np.tile(gray, [math.ceil(side / len(gray))] * 2)[:side, :side]
            with stage_path(path) as staging_path:
                tifffile.imwrite(staging_path, scene, tile=(512, 512))
        return path, side**2


@contextmanager
def stage_path(path):
    """Yield a path that is renamed to `path` on success, so that no incomplete input is reused."""
    staging_path = path.with_name(f"incomplete-{path.name}")
    shutil.rmtree(staging_path, ignore_errors=True)
    yield staging_path
    staging_path.rename(path)
    os.sync()  # otherwise, writeback would compete with the measured commands


def encode_image(extension, rgb_image, *parameters):
    return cv2.imencode(extension, rgb_image[..., ::-1], parameters)[1].tobytes()


def write_files(contents, suffix, directory):
    directory.mkdir(parents=True)
    for index, content in enumerate(contents[:BLOCK_TILE_COUNT]):
        (directory / f"{index:03}.{suffix}").write_bytes(content)


def write_tar(path, contents):
    """Write what the webdataset package writes: a PAX header for each image and each label."""
    with tarfile.open(path, "w") as archive:
        for index, image_content in enumerate(contents):
            for suffix, content in [("cls", b"0"), ("jpg", image_content)]:
                header = tarfile.TarInfo(f"{index:06}.{suffix}")
                header.size, header.mtime = len(content), 0.5
                archive.addfile(header, io.BytesIO(content))


def write_zip(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for index, content in enumerate(contents):
            archive.writestr(f"tiles/{index:06}.jpg", content)


def write_parquet(path, contents):
    """Write what the datasets package writes: row groups of 100 images."""
    import pyarrow as pa
    from pyarrow import parquet

    images = [{"bytes": content, "path": f"{i:06}.jpg"} for i, content in enumerate(contents)]
    parquet.write_table(pa.table({"image": images}), path, row_group_size=100)


SHARD_WRITERS = {"tar": write_tar, "zip": write_zip, "parquet": write_parquet}


def write_block(path, block, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(block)
