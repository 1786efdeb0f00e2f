"""Classify image files into a table of predictions, for ``gputex classify``."""

import math
from collections import Counter
from pathlib import Path

from gputex.errors import InputError, emit_warning
from gputex.execution.context import open_execution_context
from gputex.io.image_batch import InputTraits
from gputex.io.writers.atomic import check_figure_path, write_figure
from gputex.io.writers.journal import open_journal
from gputex.io.writers.vectors import DRIVERS_BY_SUFFIX
from gputex.jobs.reading.dataset_reader import DatasetReader
from gputex.jobs.reading.model_input import create_model_reader
from gputex.jobs.reading.working_size import warn_if_pixel_sizes_differ
from gputex.jobs.tables.coordinates import GeometryIndex
from gputex.jobs.tables.job_state import serialize_prediction
from gputex.jobs.tables.row_builders import REJECTED_COUNT_KEY, PredictionRowBuilder
from gputex.jobs.tables.slide_results import compute_class_areas, create_preview
from gputex.jobs.tables.table_job import TableJob, TableSummary, TableWriter
from gputex.jobs.tables.vector_output import VectorWriter
from gputex.models.input_shift import check_model_input
from gputex.models.model import validate_reject_threshold
from gputex.models.model_file import read_model

_MAX_FILES_WITHOUT_EARLY_WARNING = 1000
_SAMPLED_FILE_COUNT = 16_384  # decoding starts once this many files are listed


def classify_files(
    model_path: Path,
    job: TableJob,
    with_probabilities: bool,
    reject_threshold: float = 1.0,
    allow_shift: bool = False,
) -> tuple[TableSummary, int | None]:
    """Return the summary and the number of rejected tiles, or None if the model rejects none."""
    reject_threshold = validate_reject_threshold("--reject-threshold", reject_threshold)
    model, model_channel_axis = read_model(model_path)
    if model.is_one_class and with_probabilities:
        raise InputError(
            "A one-class model has no probabilities. Omit --probabilities, and use the novelty "
            "column."
        )
    pixel_format = model.extractor.pixel_format
    task_reader = create_model_reader(model, model_channel_axis, job.tiling, allow_shift)
    if job.preview_path:
        check_figure_path(job.preview_path, overwrite=True)  # the writer checks the rest
        if not task_reader.tiling.tile:
            raise InputError("--preview draws the tiles of a slide or scene. Pass --tile.")
    listing = job.start_listing(DRIVERS_BY_SUFFIX)
    # The value scale of other dtypes is checked on a sample of all files.
    listing.list_until(_SAMPLED_FILE_COUNT if pixel_format.dtype == "uint8" else math.inf)
    is_color_model = pixel_format.channel_count == 3
    with open_journal(job.output) as journal, DatasetReader(listing, task_reader) as reader:
        job.start_backend()
        if not job.scheduler:
            with open_execution_context() as context:
                model.get_scorer(context.backend)  # overlaps the start of the decode processes
        writer = TableWriter(job, journal, reader)
        writer.check_output(model_path)
        first_tiles = next(reader.sample_tiles(1))
        check_model_input(model, first_tiles.pixel_format, reader.sample_tiles, allow_shift)
        model.warn_if_sizes_differ(first_tiles.count_sizes())
        is_large_job = len(listing.entries) > _MAX_FILES_WITHOUT_EARLY_WARNING
        if is_color_model and InputTraits.COLOR not in reader.traits and is_large_job:
            emit_warning(
                "The images read so far are gray, but the model requires color. "
                "The job will fail if all images are gray."
            )
        row_builder = PredictionRowBuilder(model, with_probabilities, reject_threshold)
        index, write_output = GeometryIndex(listing.entries, reader.task_reader.tiling), None
        if job.output.suffix.lower() in DRIVERS_BY_SUFFIX:
            listing.list_until()
            write_output = VectorWriter(job.output, index, row_builder).write_output
        job_state = serialize_prediction(
            model_path, with_probabilities, reject_threshold if model.novelty else None
        )
        if model.file_metadata:  # the option then determines which files are rejected
            job_state["--allow-shift"] = allow_shift
        summary = writer.write_parts(row_builder, job_state)
        has_gray_images = is_color_model and InputTraits.GRAY in summary.traits
        if has_gray_images and InputTraits.COLOR not in summary.traits:
            journal.discard()
            raise InputError(
                "All images are gray, but the model was trained on color images. "
                "Pass the original color images, or train on gray images."
            )
        if has_gray_images:
            emit_warning(
                "Some images are gray. Their labels are reliable only if the training set "
                "contained gray images."
            )
        warn_if_pixel_sizes_differ(reader.file_metadata, model, job.tiling.pixel_size)
        if job.json_path:
            summary.class_areas = compute_class_areas(index, row_builder, journal.iter_tables())
        figure = job.preview_path and create_preview(index, row_builder, journal.iter_tables())
        writer.commit(summary, write_output)
        if job.preview_path:
            write_figure(job.preview_path, figure)
    rejected_count = summary.label_counts.pop(REJECTED_COUNT_KEY, 0)
    summary.label_counts = Counter(dict.fromkeys(row_builder.class_names, 0) | summary.label_counts)
    return summary, rejected_count if model.novelty and not model.is_one_class else None
