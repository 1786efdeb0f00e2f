"""Manifests with nonportable paths or inconsistent labels."""

import os
from pathlib import Path

import pytest

from gputex import InputError
from gputex.io.sources.manifest import ManifestSource


def list_manifest(*rows):
    Path("tiles").mkdir()
    for name in ("a.png", "b.png"):
        Path("tiles", name).touch()
    Path("list.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    (entry_run,) = ManifestSource("list.csv").list_entries(needs_labels=True)
    return [os.path.normpath(name) for name in entry_run.entries.names]


def test_backslashes_and_invisible_characters_resolve_to_the_files():
    assert list_manifest("tiles\\a.png,1", "tiles/b.png\u200b,10") == ["tiles/a.png", "tiles/b.png"]


def test_numerically_equal_labels_raise_input_error():
    with pytest.raises(InputError, match="'1' and '1.0'"):
        list_manifest("tiles/a.png,1", "tiles/b.png,1.0")


def test_different_labels_of_one_file_raise_input_error():
    with pytest.raises(InputError, match=r"line 4 labels ./tiles/a.png as 'y', but .*line 2"):
        list_manifest("tiles/a.png,x", "tiles/b.png,y", "./tiles/a.png,y")
