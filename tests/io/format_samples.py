"""Writes one small file for each supported format and encoding."""

import imagecodecs
import nibabel
import numpy as np
import rasterio
import tifffile
from PIL import Image

SHAPE = 24, 40
GEO_PROFILE = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}


def create_noise(shape, dtype=np.uint8, high=256, seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def write_raster(path, bands, attributes=None, **profile):
    """Write the (band, row, column) array `bands` with GDAL, and set the dataset `attributes`."""
    count, height, width = bands.shape
    profile = {"driver": "GTiff"} | GEO_PROFILE | profile
    with rasterio.open(
        path, "w", count=count, height=height, width=width, dtype=bands.dtype, **profile
    ) as dataset:
        dataset.write(bands)
        for name, value in (attributes or {}).items():
            setattr(dataset, name, value)


def write_nifti(path, voxels, **options):
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4), **options), path)


def write_samples(directory):
    """Return a dict from each path to its (image, row, column, channel) pixels, None if lossy."""
    rgb, gray = create_noise((*SHAPE, 3)), create_noise((*SHAPE, 1), seed=1)
    deep = create_noise((2, 2, *SHAPE), np.uint16, 4096)
    frames = create_noise((3, *SHAPE, 3), high=4) * np.uint8(85)
    samples = {}

    def add_sample(name, expected):
        samples[directory / name] = expected
        return directory / name

    for suffix in ("png", "bmp", "ppm", "webp", "jp2", "tif"):
        Image.fromarray(rgb).save(add_sample(f"rgb.{suffix}", rgb[None]), lossless=True)
    for suffix in ("png", "bmp", "pgm"):
        Image.fromarray(gray[..., 0]).save(add_sample(f"gray.{suffix}", gray[None]))
    Image.fromarray(deep[0, 0]).save(add_sample("deep.png", deep[:1, 0, ..., None]))
    for suffix in ("png", "gif", "webp"):
        first, *others = map(Image.fromarray, frames)
        path = add_sample(f"frames.{suffix}", frames)
        first.save(path, save_all=True, append_images=others, lossless=True)
    header = "P2\n{1} {0}\n255".format(*SHAPE)
    np.savetxt(add_sample("ascii.pgm", gray[None]), gray[..., 0], "%d", header=header, comments="")
    Image.fromarray(rgb).save(add_sample("baseline.jpg", None))
    Image.fromarray(rgb).save(add_sample("progressive.jpg", None), progressive=True)
    Image.fromarray(rgb).convert("CMYK").save(add_sample("cmyk.jpg", None))
    add_sample("deep.jpg", None).write_bytes(imagecodecs.jpeg8_encode(deep[0, 0], bitspersample=12))
    Image.fromarray(rgb).save(add_sample("jpeg_strips.tif", None), compression="jpeg")
    tifffile.imwrite(add_sample("jpeg_tiles.tif", None), rgb, compression="jpeg", tile=(16, 16))
    for compression in ("none", "lzw", "deflate", "zstd", "packbits"):
        for name, layout in {"strips": {"rowsperstrip": 7}, "tiles": {"tile": (16, 16)}}.items():
            path = add_sample(f"{compression}_{name}.tif", rgb[None])
            tifffile.imwrite(path, rgb, compression=compression, **layout)
    tifffile.imwrite(add_sample("pages.tif", deep[0, ..., None]), deep[0])
    for name, options in {"axes.ome.tif": {}, "imagej.tif": {"imagej": True}}.items():
        path = add_sample(name, np.moveaxis(deep, 1, -1))
        tifffile.imwrite(path, deep, metadata={"axes": "ZCYX"}, **options)
    bands, attributes = np.moveaxis(deep[:1], 1, -1), {"nodata": 7, "scales": [2, 3]}
    write_raster(add_sample("geo.tif", bands), deep[0], attributes, compress="lzw")
    write_raster(add_sample("lerc.tif", bands), deep[0], compress="lerc")
    write_raster(
        add_sample("geo.jp2", bands), deep[0], driver="JP2OpenJPEG", reversible=True, quality=100
    )
    write_raster(add_sample("envi.dat", bands), deep[0], driver="ENVI")
    np.save(add_sample("array.npy", gray[None]), gray[..., 0])
    for name in ("volume.nii", "volume.nii.gz"):
        write_nifti(add_sample(name, deep[0, ..., None]), deep[0].T)
    return samples
