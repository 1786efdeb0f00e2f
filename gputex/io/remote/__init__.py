"""Read access to URLs. Only `clients` imports fsspec, and only for the first request."""
