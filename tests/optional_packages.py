"""Imports of the test dependencies that have no build for Python 3.15."""

import os
import sys
from importlib import import_module

import pytest

OPTIONAL_PACKAGES = ("h5py", "mahotas", "numba_cuda", "skimage")


def import_or_skip(module_name):
    """Import a module, or skip the test if it is missing. CI on Python 3.14 must not skip."""
    __tracebackhide__ = True
    assert module_name.partition(".")[0] in OPTIONAL_PACKAGES
    if os.environ.get("CI") and sys.version_info[:2] == (3, 14):
        return import_module(module_name)
    return pytest.importorskip(module_name)
