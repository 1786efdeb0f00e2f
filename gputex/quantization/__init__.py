"""Conversion of pixel values to gray levels: value ranges, thresholds and preprocessing."""
