"""Select the band order and value scale to which a job converts its files."""

from dataclasses import replace

from gputex.errors import InputError, emit_warning
from gputex.io.band_order import get_name_keys
from gputex.io.image_metadata import NO_METADATA, ImageMetadata
from gputex.io.pixel_conversion import (
    MetadataChecks,
    MetadataConverter,
    format_scale,
    get_conversion,
)
from gputex.io.rasters import UnreadableFileError
from gputex.jobs.reading.dataset_reader import DatasetReader
from gputex.jobs.reading.working_size import record_pixel_size


def set_reference_metadata(reader: DatasetReader, is_training: bool) -> MetadataConverter:
    """Make `reader` convert all files to the metadata of a probed file, and return the converter.

    Only training converts the scale and offset. A feature table refers to stored values.
    """
    pixel_format = reader.task_reader.pixel_format
    assert pixel_format
    reader.probe_files()
    checks = MetadataChecks.TRAINING if is_training else MetadataChecks.MOVED_BAND
    converter = _select_reference(reader, MetadataConverter(NO_METADATA, *pixel_format, checks))
    reader.set_pixel_converter(converter)
    return converter


def get_training_metadata(reader: DatasetReader, converter: MetadataConverter) -> ImageMetadata:
    """Return the metadata that a model records, after `reader` has read all files.

    Band names are omitted if they vary between the files.
    """
    if message := _describe_missed_conversion(reader, converter):
        raise InputError(message)
    metadata = _select_reference(reader, converter).expected
    if len({frozenset(get_name_keys(other)) for other in reader.file_metadata} - {frozenset()}) > 1:
        metadata = metadata._replace(band_names=())
    return record_pixel_size(metadata, reader.file_metadata, reader.task_reader.tiling.pixel_size)


def check_feature_metadata(reader: DatasetReader, converter: MetadataConverter) -> None:
    """Warn if the files that `reader` has read yield features that are not comparable."""
    if message := _describe_missed_conversion(reader, converter):
        emit_warning(message)
    descriptions = {
        frozenset(zip(metadata.scales, metadata.offsets, strict=True)): (
            f"{reader.entries.names[file_index]} declares {format_scale(metadata)}"
        )
        for metadata, file_index in reader.file_metadata.items()
    }
    if len(descriptions) > 1:
        first, second, *_ = descriptions.values()
        emit_warning(
            f"{first}, but {second}. Features refer to stored values, so they are not comparable "
            "between these files. Convert them with gdal_translate -unscale -ot Float32."
        )


def _select_reference(reader: DatasetReader, converter: MetadataConverter) -> MetadataConverter:
    """Return `converter` for the first of the files read so far that declare the most fields."""

    def count_fields(metadata: ImageMetadata) -> int:
        fields = metadata.band_names, metadata.band_colors, metadata.scales
        return sum(len(values) == converter.channel_count for values in fields)

    expected = max([NO_METADATA, *reader.file_metadata], key=count_fields)
    if converter.checks != MetadataChecks.TRAINING:
        expected = expected._replace(scales=(), offsets=())
    return replace(converter, expected=expected)


def _describe_missed_conversion(reader: DatasetReader, converter: MetadataConverter) -> str | None:
    """Name a file that `converter` did not convert, because no probed file declared the field."""
    complete_converter = _select_reference(reader, converter)
    if complete_converter == converter:
        return None
    for metadata, file_index in reader.file_metadata.items():
        try:
            if get_conversion(converter, metadata) == get_conversion(complete_converter, metadata):
                continue
        except UnreadableFileError:
            pass
        return (
            f"{reader.entries.names[file_index]} declares another band order, scale or offset than "
            "other files, and most files declare none. Declare them in all files, for example "
            "with gdal_edit."
        )
    return None
