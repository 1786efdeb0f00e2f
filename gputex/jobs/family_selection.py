"""Resolve command-line options to feature families."""

from typing import Any, NamedTuple

from gputex.domains.extractor import NO_PREPROCESSING
from gputex.errors import InputError
from gputex.families import FAMILIES, Family, replace_parameters
from gputex.models.recipe import Recipe
from gputex.quantization.preprocessing import Preprocessing
from gputex.validation import validate_choice


class FamilySelection(NamedTuple):
    """The families of `recipe_name` or `family_names`, with the parameter overrides `changes`."""

    recipe_name: str | None
    family_names: list[str] | None
    changes: dict[str, Any]

    def resolve_families(self) -> tuple[tuple[Family, ...], Preprocessing]:
        if self.recipe_name and self.family_names:
            raise InputError("Pass --family or --config, not both.")
        if self.recipe_name:
            recipe = Recipe.load(self.recipe_name)
            return tuple(replace_parameters(recipe.families, self.changes)), recipe.preprocessing
        families = [
            FAMILIES[validate_choice("family", name, FAMILIES)]()
            for name in self.family_names or ["haralick"]
        ]
        return tuple(replace_parameters(families, self.changes)), NO_PREPROCESSING
