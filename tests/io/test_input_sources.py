"""A new input source requires only its class and an entry in `SOURCES_BY_SUFFIX`."""

import os
import shutil
import zipfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gputex.io import sources
from gputex.io.entries import EntryList, Fingerprint, stat_files
from gputex.io.sources.base import EntryRun


class ZipSource(NamedTuple):
    path: str
    has_sidecars = has_links = False

    def list_entries(self, needs_labels):
        with zipfile.ZipFile(self.path) as archive:
            members = sorted(name for name in archive.namelist() if name.endswith(".png"))
        entries = EntryList.from_names([f"{self.path}/{member}" for member in members], self)
        yield EntryRun(entries, [member.partition("/")[0] for member in members])

    def get_local_path(self, name):
        return None

    def open_entry(self, name):
        with zipfile.ZipFile(self.path) as archive:
            return archive.open(name.removeprefix(f"{self.path}/"))

    def get_fingerprint(self, names):
        return Fingerprint(stat_files([self.path]) * len(names))

    def resolve_paths(self, base_directory):
        return ZipSource(os.path.join(base_directory, self.path))


def test_train_and_classify_read_from_registered_source(
    run_command, class_directories, monkeypatch
):
    monkeypatch.setitem(sources.SOURCES_BY_SUFFIX, (".tiles",), ZipSource)
    os.rename(shutil.make_archive("tiles", "zip", class_directories), "a.tiles")
    for name, source in [("directory", class_directories), ("zip", "a.tiles")]:
        run_command("train", source, "-o", f"{name}.npz")
        run_command("classify", f"{name}.npz", source, "-o", f"{name}.csv")
    actual, expected = pd.read_csv("zip.csv"), pd.read_csv("directory.csv")
    pd.testing.assert_frame_equal(actual.drop(columns="path"), expected.drop(columns="path"))
    assert actual.path[0] == f"a.tiles/{Path(expected.path[0]).relative_to(class_directories)}"


def test_resolved_entries_open_from_another_working_directory(
    class_directories, tmp_path, monkeypatch
):
    shutil.make_archive("tiles", "zip", class_directories)
    (entry_run,) = ZipSource("tiles.zip").list_entries(needs_labels=False)
    entry = entry_run.entries.resolve_names(str(tmp_path))[0]
    monkeypatch.chdir(class_directories)
    with entry.open() as file:
        assert file.read() == min(class_directories.rglob("*.png")).read_bytes()
