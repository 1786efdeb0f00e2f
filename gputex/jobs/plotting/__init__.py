"""Previews, reports and figures."""
