"""The domains that features are computed over: tiles, sliding windows and labeled objects."""
