"""The help text refers to gputex info for the names of families and recipes."""

from pathlib import Path

import pytest

import gputex.models
from gputex.families import FAMILIES


def test_info_lists_families_and_recipes(run_command):
    recipe_paths = (Path(gputex.models.__file__).parent / "recipes").glob("*.toml")
    expected_recipes = sorted(path.stem for path in recipe_paths)
    lines = run_command("info").splitlines()
    assert f"Feature families: {', '.join(FAMILIES)}" in lines
    assert f"Recipes: {', '.join(expected_recipes)}" in lines


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("features", "--family"),
        ("map", "--family"),
        ("train", "--recipe"),
        ("evaluate", "--recipe"),
    ],
)
def test_option_help_refers_to_info_command(run_command, command, option):
    option_help = run_command(command, "--help").partition(f"\n  {option}")[2].partition("\n  -")[0]
    assert "'gputex info' lists them" in " ".join(option_help.split())
