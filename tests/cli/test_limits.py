"""Oversized options and recipes give a one-line error that names the cause."""

import re
from pathlib import Path

import cv2
import pytest

from gputex import InputError, TextureClassifier
from gputex.models.recipe import Recipe

HUGE_INTEGER = 10**400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("features scene.png --tile 8 --stride {}", "--stride"),
        ("features scene.png --tile {}", "--tile"),
        ("features scene.png --range 0,{}", "value_range"),
        ("features scene.png --distances {}", "distance"),
        ("map scene.png --window {}", "window"),
        ("map scene.png --bands {}", "--bands"),
        ("train . --tile 8 --stride {}", "--stride"),
    ],
)
def test_huge_option_value_is_rejected_by_name(run_command, sample_images, arguments, message):
    cv2.imwrite("scene.png", sample_images[0, :16, :16])
    error = run_command(*arguments.format(HUGE_INTEGER).split(), status=1)
    assert re.fullmatch(f"Error: .*{message}.*\n", error)


def format_families(kind, parameters, count):
    return (
        f'[[families]]\nkind = "{kind}"\ndistances = {list(range(1, 33))}\n{parameters}\n' * count
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_families("haralick", 'features = "all"\ndirections = "each"', 200), "columns"),
        (format_families("pair_counts", 'histograms = "cooccurrence"\nlevels = 256', 2), "columns"),
        (format_families("haralick", "", 257), "257 families"),
        (f"[scale]\nlog_offset = {HUGE_INTEGER}", "log_offset has more than 300 digits"),
        (f"[scale]\nlog_offset = 1{'0' * 5000}", "not valid TOML"),
        (f"log = {'[' * 50}{']' * 50}", "nested"),
        (f"log = {'[' * 5000}{']' * 5000}", "nested"),
    ],
    ids=["features", "pairs", "families", "integer", "digits", "depth", "recursion"],
)
def test_oversized_recipe_is_rejected(text, message):
    Path("recipe.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Recipe.load("recipe.toml")


def test_integer_beyond_float64_is_rejected(texture_tiles):
    with pytest.raises(InputError, match="min_valid"):
        TextureClassifier(recipe={"prepare": {"min_valid": HUGE_INTEGER}}).fit(*texture_tiles[:2])


def test_missing_band_is_reported_by_number(run_command, class_directories):
    assert "require 7 bands" in run_command("train", class_directories, "--bands", 7, status=1)
