"""Jobs that read one scene and write one raster."""
