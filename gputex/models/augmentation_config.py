"""The [augment] section of a recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gputex.validation import as_tuple, validate_choice, validate_integer, validate_unique

PERTURBATION_NAMES = ("rotation", "rescale", "blur", "gamma", "noise", "jpeg")
"""In the order of application. Bit i of a copy's flags is set if perturbation i was applied."""
MAX_COPIES = 16


@dataclass(frozen=True)
class AugmentationConfig:
    perturbations: str | Sequence[str] = "auto"
    """Names from PERTURBATION_NAMES, or "auto": all that do not lower held-out accuracy."""
    copies: int = 1
    """The number of perturbed copies of each training tile. 0 disables augmentation."""
    seed: int = 0

    def __post_init__(self) -> None:
        validate_integer("copies", self.copies, 0, MAX_COPIES)
        validate_integer("seed", self.seed, 0)
        if not self.is_automatic:
            names = [
                validate_choice("perturbation", name, PERTURBATION_NAMES)
                for name in as_tuple(self.perturbations)
            ]
            object.__setattr__(self, "perturbations", validate_unique("perturbations", names))

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.perturbations, str) and self.perturbations == "auto"

    @property
    def names(self) -> Sequence[str]:
        """The perturbations that may be applied."""
        if not self.copies:
            return ()
        return PERTURBATION_NAMES if self.is_automatic else self.perturbations

    def exclude_flags(self, flags: int) -> "AugmentationConfig":
        """Return the configuration without the perturbations in `flags`, to record a selection."""
        if not flags:
            return self
        names = [name for index, name in enumerate(PERTURBATION_NAMES) if not flags >> index & 1]
        return replace(self, perturbations=names) if names else NO_AUGMENTATION

    def apply_override(self, augment: Any) -> "AugmentationConfig":
        """Apply an estimator's `augment` parameter: "auto", a bool, None or perturbation names."""
        if isinstance(augment, str) and augment == "auto":
            return self
        if isinstance(augment, np.bool_):
            augment = bool(augment)
        if augment is None or augment is False:
            return NO_AUGMENTATION
        perturbations = self.perturbations if augment is True else augment
        return replace(self, perturbations=perturbations, copies=self.copies or 1)


NO_AUGMENTATION = AugmentationConfig(copies=0)
