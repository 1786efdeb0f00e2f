"""Training and cross-validation on labeled files."""
