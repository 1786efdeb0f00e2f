"""The options of the features and map commands that select and configure feature families."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gputex.cli.console import print_message
from gputex.errors import InputError
from gputex.validation import MAX_INTEGER_DIGITS

if TYPE_CHECKING:
    from gputex.domains.extractor import Extractor

FamilyNames = Annotated[
    str | None,
    Option(
        "--family",
        metavar="A,B",
        help="Feature families; 'gputex info' lists them. Default: haralick.",
    ),
]
FeatureNames = Annotated[
    str | None,
    Option(
        "--features",
        metavar="A,B",
        help="Haralick feature names, 'thirteen' or 'all'. Default: eight features.",
    ),
]
Levels = Annotated[
    int | None, Option(metavar="N", help="Number of gray levels, 2 to 256. Default: 32.")
]
Distances = Annotated[str | None, Option(metavar="1,2", help="Distances in pixels. Default: 1.")]
Directions = Annotated[
    str | None,
    Option(
        metavar="MODE", help="How directions are combined: mean (default), range, each or merged."
    ),
]
Binning = Annotated[
    str | None,
    Option(metavar="MODE", help="Quantization method: uniform (default), quantile or equalize."),
]
ValueRange = Annotated[
    str | None,
    Option(
        "--range",
        "--value-range",
        metavar="LOW,HIGH",
        help="Value range of the gray levels: one pair, one pair per channel, auto or each.",
    ),
]
Convention = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Feature definitions: skimage or mahotas (both at 256 levels), or ibsi.",
    ),
]
Neighbors = Annotated[
    str | None,
    Option(
        metavar="PATTERN",
        help="Growth of edge segments: 4, 8, horizontal, vertical, diagonal, antidiagonal, normal "
        "or euclidean.",
    ),
]
Generations = Annotated[
    str | None,
    Option(metavar="1,2,4", help="Growth steps of edge_cooccurrence, 1 to 32. Default: 1,2,4."),
]
Recipe = Annotated[
    str | None,
    Option(
        "--recipe",
        "--config",
        metavar="NAME|FILE",
        help="Use the families of this recipe. The options above override their parameters.",
    ),
]


def create_family_selection(
    recipe_name: str | None,
    family_names: str | None,
    feature_names: str | None,
    distances: str | None,
    value_range: Any,
    **other_parameters: Any,
) -> Any:
    from gputex.jobs.family_selection import FamilySelection

    if (
        value_range not in (None, "auto", "each")
        and len(value_range := parse_numbers("--range", value_range)) > 2
    ):
        value_range = [value_range[start : start + 2] for start in range(0, len(value_range), 2)]
    parameters = {
        "features": _split_list(feature_names),
        "distances": parse_numbers("--distances", distances),
        "value_range": value_range,
        **other_parameters,
    }
    if (
        parameters["convention"] in ("skimage", "mahotas")
        and parameters["levels"] is None
        and not recipe_name
    ):
        parameters["levels"] = 256  # these libraries do not quantize
    overrides = {name: value for name, value in parameters.items() if value is not None}
    return FamilySelection(recipe_name, _split_list(family_names), overrides)


def print_gray_levels(extractor: "Extractor") -> None:
    for quantizer in dict.fromkeys(
        quantizer for quantizer in extractor.quantizers if not quantizer.is_per_tile
    ):
        ranges = quantizer.ranges or ()
        range_text = " ".join(
            f"{low!r},{high!r}" for low, high in ranges[: 1 if len(set(ranges)) == 1 else None]
        )
        suffix = f", range {range_text}" if range_text else ""
        print_message(f"Gray levels: {quantizer.level_count}{suffix}")


def parse_neighbors(text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


def parse_numbers(option: str, text: str | None) -> Any:
    if (tokens := _split_list(text)) is None:
        return None
    try:
        return [
            int(token)
            if token.lstrip("-").isdecimal() and len(token) <= MAX_INTEGER_DIGITS
            else float(token)
            for token in tokens
        ]
    except ValueError:
        raise InputError(
            f"{option} must be a comma-separated list of numbers, got {text!r}."
        ) from None


def _split_list(text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()
