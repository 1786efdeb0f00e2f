"""A Numba disk cache that is keyed on all the sources that a function can inline.

The default cache tracks only the file that defines a function, although the compiled code also
contains the functions and constants that this file imports.
"""

import hashlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile

# Parsing the modules with `ast` instead would increase the startup time.
_IMPORT_PATTERN = re.compile(r"^ *(?:from ([\w.]+) )?import (\([^)]*\)|.+)", re.MULTILINE)


class SourceDigestCache(FunctionCache):
    """Names its files by `compute_source_digest`, and deletes those of other digests on saving."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._digest = compute_source_digest(function.__module__)
        self._file_prefix, _, suffix = self._impl.filename_base.rpartition("-")
        filename_base = f"{self._file_prefix}-{self._digest}-{suffix}"
        self._cache_file = IndexDataCacheFile(self.cache_path, filename_base, self._digest)

    def save_overload(self, sig: Any, data: Any) -> None:
        for path in Path(self.cache_path).glob(f"{self._file_prefix}-*.nb[ci]"):
            if self._digest not in path.name:
                with suppress(OSError):  # another process may have deleted or opened the file
                    path.unlink()
        super().save_overload(sig, data)


@cache
def compute_source_digest(module_name: str) -> str:
    """Return a digest of `module_name` and its transitive imports from the same package."""
    module_names, pending_names = set(), {module_name}
    while pending_names:
        module_names |= pending_names
        pending_names = set().union(*map(find_imported_modules, pending_names)) - module_names
    sources = "\0".join(map(_read_source, sorted(module_names)))
    return hashlib.sha256(sources.encode()).hexdigest()[:16]


@cache
def find_imported_modules(module_name: str) -> frozenset[str]:
    """Return the modules of the same top-level package that `module_name` imports directly."""
    is_package = _get_source_path(module_name).name == "__init__.py"
    parent_name = module_name if is_package else module_name.rpartition(".")[0]
    root_name = module_name.partition(".")[0]
    imported_names = set()
    for origin, targets in _IMPORT_PATTERN.findall(_read_source(module_name)):
        prefix = f"{resolve_name(origin, parent_name)}." if origin else ""
        for target in re.findall(r"[\w.*]+", re.sub(r"#.*|\bas \w+", "", targets)):
            name = prefix + target
            if name.partition(".")[0] == root_name:
                # `target` may be a submodule, or an attribute of `origin`.
                is_module = _get_source_path(name).is_file()
                imported_names.add(name if is_module else name.rpartition(".")[0])
    return frozenset(imported_names)


@cache
def _get_source_path(module_name: str) -> Path:
    root_name, *parts = module_name.split(".")
    path = Path(sys.modules[root_name].__path__[0], *parts)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _read_source(module_name: str) -> str:
    return _get_source_path(module_name).read_text(encoding="utf-8")
