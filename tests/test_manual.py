"""Execute the manual's code examples unmodified, and import the benchmark scripts."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest
from optional_packages import OPTIONAL_PACKAGES, import_or_skip

from gputex.models.recipe import Recipe

ROOT_DIRECTORY = Path(__file__).parents[1]
PAGE_PATHS = [ROOT_DIRECTORY / "README.md", *sorted((ROOT_DIRECTORY / "docs").glob("*.md"))]
SCRIPT_PATHS = sorted(
    path for path in ROOT_DIRECTORY.glob("bench/*.py") if "__main__" in path.read_text("utf-8")
)


def list_examples(language):
    return [
        pytest.param(code, id=page_path.stem)
        for page_path in PAGE_PATHS
        for code in re.findall(f"```{language}\n(.*?)```", page_path.read_text("utf-8"), re.S)
    ]


@pytest.mark.parametrize("code", list_examples("python"))
def test_python_examples_run(code):
    for package in re.findall(r"^(?:import|from) (\w+)", code, re.M):
        if package in OPTIONAL_PACKAGES:
            import_or_skip(package)
    exec(code, {})


@pytest.mark.parametrize("recipe_text", list_examples("toml"))
def test_recipe_examples_round_trip_through_toml(recipe_text):
    serialized = Recipe.load(tomllib.loads(recipe_text)).to_toml()
    assert Recipe.load(tomllib.loads(serialized)).to_toml() == serialized


@pytest.mark.parametrize("script_path", SCRIPT_PATHS, ids=lambda path: path.stem)
def test_benchmark_scripts_import_and_define_main(script_path, monkeypatch):
    monkeypatch.syspath_prepend(script_path.parent)
    assert "main" in runpy.run_path(script_path)
