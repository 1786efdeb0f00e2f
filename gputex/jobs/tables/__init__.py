"""Resumable jobs that write a table."""
