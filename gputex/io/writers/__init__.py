"""Atomic writers of tables, rasters and job journals."""
