"""Read the input files of a job as batches of tiles."""
