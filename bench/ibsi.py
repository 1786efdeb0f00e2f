"""Compare gputex with IBSI's 150 co-occurrence values for its digital phantom.

    python bench/ibsi.py DIRECTORY

DIRECTORY contains phantom.nii.gz, mask.nii.gz and glcm_reference.csv (columns: tag, value).
"""

import csv
import sys
from pathlib import Path

import nibabel
import numpy as np

import gputex

FEATURES_BY_TAG = {
    "joint_max": "max_probability",
    "joint_avg": "mean",
    "joint_var": "variance",
    "joint_entr": "entropy",
    "diff_avg": "dissimilarity",
    "diff_var": "difference_variance",
    "diff_entr": "difference_entropy",
    "sum_avg": "sum_average",
    "sum_var": "sum_variance",
    "sum_entr": "sum_entropy",
    "energy": "asm",
    "contrast": "contrast",
    "dissimilarity": "dissimilarity",
    "inv_diff": "inverse_difference",
    "inv_diff_norm": "idn",
    "inv_diff_mom": "homogeneity",
    "inv_diff_mom_norm": "idmn",
    "inv_var": "inverse_variance",
    "corr": "correlation",
    "auto_corr": "autocorrelation",
    "clust_tend": "sum_variance",
    "clust_shade": "cluster_shade",
    "clust_prom": "cluster_prominence",
    "info_corr1": "imc1",
    "info_corr2": "imc2",
}


def compute_features(phantom, mask):
    """Return the features by IBSI tag. The values of `phantom` are 1-based gray levels."""
    level_count, actual = int(phantom[mask].max()), {}
    for suffix, directions in [("avg", "mean"), ("comb", "merged")]:
        family = gputex.Haralick(
            "all",
            level_count,
            directions=directions,
            value_range=(1, level_count + 1),
            convention="ibsi",
        )
        for dimensionality, result in {
            "2D": gputex.tile_features(list(phantom), family, mask=list(mask)),
            "2_5D": gputex.region_features(phantom, mask, family, volume="in-plane"),
            "3D": gputex.region_features(phantom, mask, family, volume=True),
        }.items():
            values = dict(zip(family.features, result.values.mean(axis=0), strict=True))
            actual |= {
                f"cm_{tag}_{dimensionality}_{suffix}": values[name]
                for tag, name in FEATURES_BY_TAG.items()
            }
    return actual


def main(data_directory):
    phantom, mask = (
        np.asarray(nibabel.load(data_directory / f"{name}.nii.gz").dataobj).T
        for name in ("phantom", "mask")
    )
    actual = compute_features(phantom, mask > 0)
    with (data_directory / "glcm_reference.csv").open(newline="") as file:
        expected = {row["tag"]: float(row["value"]) for row in csv.DictReader(file)}
    mismatched_tags = [
        tag for tag, value in expected.items() if float(f"{actual[tag]:.3g}") != value
    ]
    for tag in mismatched_tags:
        print(f"{tag}: {actual[tag]:.5g}, but IBSI has {expected[tag]}")
    match_count = len(expected) - len(mismatched_tags)
    print(f"{match_count} of {len(expected)} values agree to three significant digits.")
    return bool(mismatched_tags)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
