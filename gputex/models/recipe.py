"""Recipes: the configuration of preprocessing, families, scaling and classifier."""

import inspect
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from gputex.classifiers import CLASSIFIERS, TableEstimator
from gputex.domains.extractor import validate_families
from gputex.errors import InputError
from gputex.families import FAMILIES, Family, PairCounts
from gputex.models.augmentation_config import NO_AUGMENTATION, AugmentationConfig
from gputex.models.scaling import ScalingConfig
from gputex.quantization.preprocessing import Preprocessing
from gputex.validation import parse_toml, validate_choice, validate_float

MAX_RECIPE_BYTES = 1 << 20
MAX_FAMILY_COUNT = 256
MAX_COLUMN_COUNT, MAX_PAIR_COUNT_COLUMNS = 1 << 16, 1 << 23  # per channel
DEFAULT_MIN_VALID = 0.5
_SECTION_NAMES = ("prepare", "families", "scale", "classifier", "augment")
_BASE_RECIPE_NAMES = {"standard": "haralick-laws", "fast": "haralick"}
"""The recipes whose settings apply if the families of "standard" or "fast" are replaced."""

type RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Recipe:
    preprocessing: Preprocessing
    min_valid: float
    """The minimum fraction of valid pixels for a tile to be labeled."""
    families: tuple[Family, ...]
    scaling: ScalingConfig
    classifier: TableEstimator
    """An unfitted estimator."""
    augmentation: AugmentationConfig = NO_AUGMENTATION

    def __post_init__(self) -> None:
        validate_float("min_valid", self.min_valid, 0, 1)
        if not isinstance(self.classifier, TableEstimator):
            raise InputError(
                f"classifier must be a gputex classifier, got {self.classifier!r}. To use another "
                "classifier, combine it with TextureFeatures in a scikit-learn Pipeline."
            )
        self.classifier.check_parameters()
        object.__setattr__(self, "classifier", self.classifier.adapt_to_families(self.families))
        if not self.classifier.accepts_scaling:
            object.__setattr__(self, "scaling", ScalingConfig(standardize=False))

    @classmethod
    def load(cls, source: RecipeSource = None, families: Any = None) -> "Recipe":
        """Load `source`: a built-in name, a TOML path, or a dict. None selects "standard".

        `families` replace those of `source`, unless None. If their classes differ, the result
        inherits nothing from "standard" or "fast", whose settings depend on their families.
        """
        source = "standard" if source is None else source
        try:
            sections = _read_sections(source)
            recipe = cls.from_sections(sections)
        except InputError as error:
            if isinstance(source, Mapping) or not os.path.exists(source):
                raise
            raise InputError(f"{source}: {error}") from None
        if families is None:
            return recipe
        families = validate_families(families)
        if list(map(type, families)) != list(map(type, recipe.families)):
            if isinstance(source, str) and source in _BASE_RECIPE_NAMES:
                sections = _read_builtin_recipe(_BASE_RECIPE_NAMES[source])
            recipe = cls.from_sections(
                _read_builtin_recipe(_BASE_RECIPE_NAMES["standard"]) | dict(sections)
            )
        return replace(recipe, families=families)

    @classmethod
    def from_sections(cls, overrides: Mapping[str, Any]) -> "Recipe":
        base_name = _BASE_RECIPE_NAMES["standard"] if "families" in overrides else "standard"
        sections: dict[str, Any] = {"prepare": {}, "augment": asdict(NO_AUGMENTATION)}
        sections |= _read_builtin_recipe(base_name) | {
            validate_choice("section", name, _SECTION_NAMES): overrides[name] for name in overrides
        }
        if not isinstance(sections["families"], list):
            raise InputError("families must be an array of tables. Write each as [[families]].")
        preprocessing, min_valid = _deserialize_preprocessing(sections["prepare"])
        return cls(
            preprocessing,
            min_valid,
            _deserialize_families(sections["families"]),
            _deserialize_scaling(sections["scale"]),
            _deserialize_estimator(sections["classifier"]),
            _deserialize_augmentation(sections["augment"]),
        )

    def replace_components(self, *, classifier: Any = None, augment: Any = "auto") -> "Recipe":
        """Return a copy with an estimator's `classifier` and `augment` parameters applied."""
        if isinstance(classifier, str):
            default_classifier = _deserialize_estimator({"kind": classifier})
            classifier = (
                self.classifier
                if isinstance(self.classifier, type(default_classifier))
                else default_classifier
            )
        return replace(
            self,
            classifier=self.classifier if classifier is None else classifier,
            augmentation=self.augmentation.apply_override(augment),
        )

    def to_toml(self) -> str:
        """Serialize every parameter explicitly, so that changed defaults cannot affect it."""
        import tomli_w  # reading a recipe does not need it

        sections = {
            "prepare": _serialize_preprocessing(self.preprocessing, self.min_valid),
            "families": [_serialize_family(family) for family in self.families],
            "scale": _serialize_scaling(self.scaling),
            "classifier": _serialize_estimator(self.classifier),
        }
        if self.augmentation.copies:
            sections["augment"] = asdict(self.augmentation)
        return tomli_w.dumps(_convert_to_toml_types(sections))


def list_recipe_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".toml") for file in (files("gputex.models") / "recipes").iterdir()
    )


def _read_sections(source: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if source in list_recipe_names():
        return _read_builtin_recipe(str(source))
    if not os.path.exists(source) and not Path(source).suffix:
        validate_choice("recipe", os.fspath(source), list_recipe_names())
    if os.path.getsize(source) > MAX_RECIPE_BYTES:
        raise InputError("The file exceeds the recipe size limit of 1 MB.")
    return parse_toml(Path(source).read_bytes())


def _read_builtin_recipe(name: str) -> dict[str, Any]:
    return parse_toml((files("gputex.models") / "recipes" / f"{name}.toml").read_bytes())


def _serialize_preprocessing(preprocessing: Preprocessing, min_valid: float) -> dict[str, Any]:
    return {
        "channels": preprocessing.channels,
        "normalize": preprocessing.normalize,
        "min_valid": min_valid,
    }


def _deserialize_preprocessing(section: Any) -> tuple[Preprocessing, float]:
    values = _serialize_preprocessing(Preprocessing(), DEFAULT_MIN_VALID)
    values |= _validate_keys("[prepare] key", _validate_table("prepare", section), values)
    preprocessing = Preprocessing(channels=values["channels"], normalize=values["normalize"])
    return preprocessing, values["min_valid"]


def _serialize_scaling(scaling: ScalingConfig) -> dict[str, Any]:
    return {
        "log": scaling.log,
        "log_offset": scaling.log_offset,
        "standardize": scaling.standardize,
        "compress": scaling.compress or None,  # omitted if false, as in recipe format 1
    }


def _deserialize_scaling(section: Any) -> ScalingConfig:
    values: dict[str, Any] = _serialize_scaling(ScalingConfig()) | {"compress": False}
    values |= _validate_keys("[scale] key", _validate_table("scale", section), values)
    return ScalingConfig(
        log=values["log"],
        log_offset=values["log_offset"],
        standardize=values["standardize"],
        compress=values["compress"],
    )


def _deserialize_augmentation(section: Any) -> AugmentationConfig:
    values = _validate_table("augment", section)
    return AugmentationConfig(**_validate_keys("[augment] key", values, asdict(NO_AUGMENTATION)))


def _serialize_family(family: Any) -> dict[str, Any]:
    """The recipe keys of a family are its constructor parameters, which are public API."""
    return {"kind": _get_kind(family, FAMILIES)} | asdict(family)


def _deserialize_families(sections: list[Any]) -> tuple[Family, ...]:
    """Return the families of `sections`. An oversized recipe fails before all are constructed."""
    if len(sections) > MAX_FAMILY_COUNT:
        raise InputError(
            f"The recipe has {len(sections):,} families; the maximum is {MAX_FAMILY_COUNT}."
        )
    families, column_count, pair_column_count = [], 0, 0
    for section in sections:
        families.append(family := _deserialize_family(section))
        if isinstance(family, PairCounts):  # counted without constructing millions of columns
            histogram_count = family.pair_config.table_count * (1 + (family.histograms == "both"))
            pair_column_count += histogram_count * family.bin_count
        else:
            column_count += len(family.columns)
        if column_count > MAX_COLUMN_COUNT or pair_column_count > MAX_PAIR_COUNT_COLUMNS:
            raise InputError(
                f"The recipe has too many columns. The maximum per channel is {MAX_COLUMN_COUNT:,} "
                f"features and {MAX_PAIR_COUNT_COLUMNS:,} pair counts. Use fewer families, "
                "distances or features."
            )
    return validate_families(families)


def _deserialize_family(section: Any) -> Family:
    kind, parameters = _split_kind("family", section, FAMILIES)
    parameter_names = inspect.signature(FAMILIES[kind]).parameters
    return FAMILIES[kind](**_validate_keys(f"{kind} key", parameters, parameter_names))


def _serialize_estimator(estimator: TableEstimator) -> dict[str, Any]:
    return {"kind": _get_kind(estimator, CLASSIFIERS)} | estimator.serialize_parameters()


def _deserialize_estimator(section: Any) -> TableEstimator:
    kind, parameters = _split_kind("classifier", section, CLASSIFIERS)
    values = CLASSIFIERS[kind]().serialize_parameters()
    values |= _validate_keys(f"{kind} key", parameters, values)
    return CLASSIFIERS[kind].deserialize_parameters(values)


def _validate_table(section_name: str, section: Any) -> dict[str, Any]:
    if not isinstance(section, Mapping):
        raise InputError(f"The {section_name} must be a table of keys and values, got {section!r}.")
    return dict(section)


def _validate_keys(
    description: str, section: dict[str, Any], valid_keys: Collection[str]
) -> dict[str, Any]:
    return {validate_choice(description, key, valid_keys): value for key, value in section.items()}


def _split_kind(
    section_name: str, section: Any, kinds: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """Return the validated `kind` of `section`, and its other entries."""
    parameters = _validate_table(section_name, section)
    if "kind" not in parameters:
        raise InputError(
            f"The {section_name} section has no 'kind' key. Set it to one of {', '.join(kinds)}."
        )
    return validate_choice(f"{section_name} kind", parameters.pop("kind"), kinds), parameters


def _get_kind(instance: Any, classes_by_kind: Mapping[str, type]) -> str:
    return next(kind for kind, cls in classes_by_kind.items() if isinstance(instance, cls))


def _convert_to_toml_types(value: Any) -> Any:
    """Omit None values, convert NumPy types, and reject user-defined feature functions."""
    if isinstance(value, dict):
        return {
            key: _convert_to_toml_types(item) for key, item in value.items() if item is not None
        }
    if isinstance(value, tuple | list | np.ndarray):
        return [_convert_to_toml_types(item) for item in value]
    if callable(value):
        raise InputError(
            f"A model file cannot store code, such as the feature function {value.__name__!r}. "
            "Pickle the estimator instead, or use built-in features."
        )
    return value.item() if isinstance(value, np.generic) else value
