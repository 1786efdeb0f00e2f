"""Image formats, input sources and output writers, independent of texture analysis."""
