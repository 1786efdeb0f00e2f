"""Feature families: immutable parameter sets that define output columns and compute them."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from gputex.errors import InputError
from gputex.families.base import Family
from gputex.families.edges import EdgeCooccurrence, EdgeOrientation, EdgeSeparation
from gputex.families.haralick import Haralick
from gputex.families.laws import Laws
from gputex.families.lbp import LocalBinaryPattern
from gputex.families.pair_counts import PairCounts
from gputex.families.pyramid import RegionCovariance, StructureTensor
from gputex.families.quantiles import Quantiles

FAMILIES: dict[str, type[Family]] = {
    "haralick": Haralick,
    "laws": Laws,
    "lbp": LocalBinaryPattern,
    "pair_counts": PairCounts,
    "edge_separation": EdgeSeparation,
    "edge_cooccurrence": EdgeCooccurrence,
    "edge_orientation": EdgeOrientation,
    "region_covariance": RegionCovariance,
    "structure_tensor": StructureTensor,
    "quantiles": Quantiles,
}
"""Family classes by their `kind` in a recipe."""

__all__ = [
    "FAMILIES",
    "EdgeCooccurrence",
    "EdgeOrientation",
    "EdgeSeparation",
    "Family",
    "Haralick",
    "Laws",
    "LocalBinaryPattern",
    "PairCounts",
    "Quantiles",
    "RegionCovariance",
    "StructureTensor",
    "replace_parameters",
]


def replace_parameters(families: Sequence[Any], changes: dict[str, Any]) -> list[Family]:
    """Return copies of `families`, with each of `changes` applied to those that have the field."""
    parameter_names_by_family = [{field.name for field in fields(family)} for family in families]
    for name in changes:
        if not any(name in parameter_names for parameter_names in parameter_names_by_family):
            family_names = ", ".join(type(family).__name__ for family in families)
            raise InputError(
                f"{name!r} is not a parameter of any selected family ({family_names}). "
                "Remove it, or select a family or recipe that has it."
            )
    # `distances` and `offsets` are mutually exclusive, so setting one resets the other.
    if "distances" in changes:
        changes = {"offsets": None} | changes
    if changes.get("offsets") is not None:
        changes = {"distances": (1,)} | changes
    return [
        replace(family, **{name: changes[name] for name in changes if name in parameter_names})
        for family, parameter_names in zip(families, parameter_names_by_family, strict=True)
    ]
