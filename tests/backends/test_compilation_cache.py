"""Invalidation of Numba's disk cache when an imported module changes."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import gputex
from gputex.backends.numpy.compilation_cache import find_imported_modules

PACKAGE_DIRECTORY = Path(gputex.__file__).parent
CALLER_SOURCE = """
from gputex.backends.numpy.compiler import compile_kernel
from sample.nested import offsets

@compile_kernel
def add_offset(value):
    return value + offsets.OFFSET
"""
CALLER_SCRIPT = """
from sample.caller import add_offset
print(add_offset(1), sum(add_offset.stats.cache_hits.values()))
"""


def run_cached_function(directory):
    """Return the function's result and its cache hit count, in a new process."""
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(directory / "cache")}
    command = [sys.executable, "-B", "-c", CALLER_SCRIPT]
    output = subprocess.check_output(command, cwd=directory, env=environment, text=True)
    return tuple(map(int, output.split()))


def test_changing_an_indirect_import_invalidates_and_replaces_the_cache_files(tmp_path):
    package = tmp_path / "sample"
    (package / "nested").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "nested/__init__.py").touch()
    (package / "nested/offsets.py").write_text("from ..constants import OFFSET\n")
    (package / "constants.py").write_text("OFFSET = 10\n")
    (package / "caller.py").write_text(CALLER_SOURCE)
    assert run_cached_function(tmp_path) == (11, 0)

    (package / "unrelated.py").write_text("OFFSET = 0\n")
    assert run_cached_function(tmp_path) == (11, 1)

    (package / "constants.py").write_text("OFFSET = 20\n")
    assert run_cached_function(tmp_path) == (21, 0)
    assert sorted(path.suffix for path in tmp_path.rglob("*.nb[ci]")) == [".nbc", ".nbi"]


def test_find_imported_modules_agrees_with_the_parser_for_every_backend_module():
    paths = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    backend_names = [name for name in paths if name.startswith("gputex.backends")]
    assert backend_names
    for module_name in backend_names:
        expected = set()
        for node in ast.walk(ast.parse(paths[module_name].read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                expected.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                expected.update(name if name in paths else node.module for name in names)
        assert find_imported_modules(module_name) == expected & paths.keys(), module_name
