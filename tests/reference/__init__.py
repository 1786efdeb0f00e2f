"""Unoptimized implementations of the definitions, independent of gputex."""
