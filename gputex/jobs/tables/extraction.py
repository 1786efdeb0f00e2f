"""Extract a feature table from image files, for ``gputex features``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gputex.domains.extractor import Extractor
from gputex.domains.objects import adapt_families_to_objects
from gputex.errors import InputError, emit_warning
from gputex.io.entries import EntryList
from gputex.io.sources import FileListing
from gputex.io.sources.label_files import pair_with_labels
from gputex.io.writers.journal import open_journal
from gputex.jobs.family_selection import FamilySelection
from gputex.jobs.reading.dataset_reader import DatasetReader, run_with_reader
from gputex.jobs.reading.job_metadata import check_feature_metadata, set_reference_metadata
from gputex.jobs.reading.pixel_formats import is_widened_format
from gputex.jobs.reading.task_reader import TaskReader
from gputex.jobs.tables.job_state import get_stored_pixel_format, serialize_extraction
from gputex.jobs.tables.row_builders import CENTROID_NAMES, FeatureRowBuilder, ObjectRowBuilder
from gputex.jobs.tables.table_job import TableJob, TableSummary, TableWriter


def write_features(
    selection: FamilySelection,
    job: TableJob,
    label_path: Path | None = None,
    volume_mode: Any = False,
    with_geometry: bool = False,
    channel_names: Sequence[str] = (),
) -> tuple[TableSummary, Extractor]:
    """Write the features of tiles, or of the objects in `label_path`, with a common value range."""
    (families, preprocessing), tiling = selection.resolve_families(), job.tiling.validate_stride()
    entries, label_entries = job.start_listing().list_until(), EntryList()
    if label_path:
        if tiling.pixel_size:
            raise InputError("--pixel-size cannot be combined with --labels. Omit it.")
        if tiling.tile or tiling.skip_blank or tiling.mask or preprocessing.normalize:
            raise InputError(
                "--labels cannot be combined with --tile, --mask, --skip-blank, --blank-spread "
                "or normalize, because it uses complete objects."
            )
        families = adapt_families_to_objects(families, volume_mode)
        entries, label_entries = pair_with_labels(entries, label_path, channel_names)
    elif volume_mode:
        raise InputError("--volume requires --labels. Pass a label volume or a binary mask.")
    elif with_geometry or channel_names:
        raise InputError("--geometry and --channel-files require --labels. Pass a label image.")
    centroid_names = CENTROID_NAMES[0 if volume_mode else 1 :] if with_geometry else ()

    def write_table(reader: DatasetReader) -> tuple[TableSummary, Extractor]:
        job.start_backend()
        writer = TableWriter(job, journal, reader)
        writer.check_output(*([label_path] if label_path else []))
        converter = set_reference_metadata(reader, is_training=False)
        extractor = Extractor.fit(families, reader.sample_tiles, preprocessing)
        row_builder = (
            ObjectRowBuilder(extractor, centroid_names)
            if label_path
            else FeatureRowBuilder(extractor)
        )
        job_state = serialize_extraction(extractor, bool(label_path), volume_mode)
        if with_geometry:
            job_state["--geometry"] = True
        summary = writer.write_parts(row_builder, job_state)
        if empty_count := summary.empty_file_count:
            emit_warning(
                f"No objects in {empty_count:,} of the label files; their images have no rows."
            )
        check_feature_metadata(reader, converter)
        writer.commit(summary)
        return summary, extractor

    with open_journal(job.output) as journal:
        # An earlier run may have detected color images in a gray job, which a sample can miss.
        stored_format = get_stored_pixel_format(journal.read_job_state(), [entries, label_entries])
        is_widened = stored_format and is_widened_format(stored_format, volume_mode)
        task_reader = TaskReader(tiling, volume_mode, stored_format if is_widened else None)
        return run_with_reader(
            FileListing(entries=entries),
            task_reader,
            write_table,
            journal.discard,
            label_entries=label_entries,
            families=families,
        )
