"""Rejection, augmentation and --robustness in the evaluate command."""

import re
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest

from gputex.jobs.training import robustness


@pytest.fixture(autouse=True)
def _use_one_decode_process(monkeypatch):
    monkeypatch.setenv("GPUTEX_THREADS", "1")


def parse_robustness_table(output):
    """Return the accuracy of each perturbation, in percent."""
    rows = re.findall(r"^(\S.*?) +([\d.]+)% +[+-][\d.]+ +[\d.]+%$", output, re.MULTILINE)
    return {name: float(accuracy) for name, accuracy in rows}


def test_robustness_shows_which_perturbation_changes_the_class(run_command, rng, monkeypatch):
    for name, kernel_size in (("horizontal", (9, 1)), ("vertical", (1, 9))):
        Path("stripes", name).mkdir(parents=True)
        for index in range(5):
            image = cv2.blur(rng.integers(0, 256, (96, 128), np.uint8), kernel_size)
            cv2.imwrite(f"stripes/{name}/{index}.png", image)
    monkeypatch.setattr(robustness, "MAX_TILE_COUNT", 40)
    output = run_command("evaluate", "stripes", "--tile", 32, "--robustness")
    accuracies = parse_robustness_table(output)
    assert "harder to distinguish: rotation." in output
    assert "on 40 perturbed test tiles" in output
    assert len(accuracies) == 13
    assert accuracies["Rotation 90"] == 0
    assert min(accuracies[name] for name in ("None", "JPEG 75", "Noise 2", "6 bits")) >= 95


def test_robustness_of_float_stacks_omits_8_bit_perturbations(run_command, texture_tiles):
    tiles, labels = texture_tiles[:2]
    for label in np.unique(labels):
        Path("stacks", label).mkdir(parents=True)
        np.save(f"stacks/{label}/tiles.npy", tiles[labels == label] / 255)
    output = run_command("evaluate", "stacks", "--robustness", "--recipe", "fast", "--no-augment")
    accuracies = parse_robustness_table(output)
    assert not {"JPEG 90", "Gamma 0.8", "6 bits", "WebP 95"} & set(accuracies)
    assert accuracies["None"] == float(re.search(r"Accuracy: ([\d.]+)%", output)[1])
    assert accuracies["Offset 5"] > 80


def test_rejected_tiles_count_as_errors(run_command, class_directories):
    output = run_command("evaluate", class_directories, "--reject-threshold", 0.5, "-o", "report")
    table = pd.read_csv("report/predictions.csv")
    is_rejected = table.predicted.isna()
    assert 0 < is_rejected.sum() < len(table)
    assert is_rejected.equals(table.novelty > 0.5)
    assert f"{is_rejected.sum()} tiles were rejected" in output
    assert f"Accuracy: {(table.predicted == table.label).mean():.1%}" in output
