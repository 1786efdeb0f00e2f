"""Run the code and the commands of the slide tutorial unmodified."""

import json
import re
import shlex
from pathlib import Path

import cv2
import numpy as np

PAGE_PATH = Path(__file__).parents[1] / "docs" / "tutorial-slides.md"


def test_model_of_20x_slide_labels_40x_slide(run_command):
    page, namespace = PAGE_PATH.read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace)
    for command in re.findall(r"```sh\ngputex (.*?)```", page, re.S):
        run_command(*shlex.split(command))
    outlines = {
        name: 2 * cv2.ellipse2Poly(*ellipse, 0, 0, 360, 15)
        for name, ellipse in zip(namespace["PHOTOGRAPHS"], namespace["ELLIPSES"][::-1], strict=True)
    }
    is_correct = []
    for feature in json.loads(Path("tiles.geojson").read_text())["features"]:
        corners = np.array(feature["geometry"]["coordinates"][0], float)
        assert np.ptp(corners, axis=0).tolist() == [96, 96]
        for name, outline in outlines.items():
            if all(cv2.pointPolygonTest(outline, corner, False) > 0 for corner in corners.tolist()):
                is_correct.append(feature["properties"]["classification"]["name"] == name)
    assert len(is_correct) > 100
    assert np.mean(is_correct) > 0.9
