"""Jobs that read input files and write output files."""
