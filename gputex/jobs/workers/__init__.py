"""Schedule tasks on decode processes or a Dask cluster."""
