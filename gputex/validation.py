"""Argument validators that every layer uses, so that error messages are consistent."""

import difflib
import math
import tomllib
from collections.abc import Collection, Hashable, Iterable
from numbers import Integral, Real
from typing import Any

from gputex.errors import InputError

MAX_IMAGE_SIDE = 2**31 - 1
MAX_INTEGER_DIGITS = 300  # arithmetic on a longer integer can overflow float64
_MAX_TOML_DEPTH = 16


def validate_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Return the element of `choices` that equals `value`, the argument of parameter `name`."""
    for choice in choices:
        if isinstance(value, Hashable) and value == choice:
            return choice
    choice_list = ", ".join(str(choice) for choice in choices if choice is not None)
    if not isinstance(value, str):
        raise InputError(f"{name} must be one of {choice_list}, got {value!r}.")
    string_choices = [choice for choice in choices if isinstance(choice, str)]
    matches = difflib.get_close_matches(value.lower(), string_choices, n=1)
    remedy = f"Did you mean {matches[0]!r}?" if matches else f"Choose from {choice_list}."
    raise InputError(f"Unknown {name} {value!r}. {remedy}")


def validate_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if is_integer and minimum <= int(value) <= maximum:
        return int(value)
    bounds = _format_bounds(minimum, maximum)
    raise InputError(f"{name} must be an integer {bounds}, got {value!r}.")


def validate_float(name: str, value: Any, minimum: float, maximum: float = math.inf) -> float:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if is_real and _is_finite(value) and minimum <= value <= maximum:
        return float(value)
    raise InputError(f"{name} must be a number {_format_bounds(minimum, maximum)}, got {value!r}.")


def validate_unique(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    """Return `values` as a tuple, which must be non-empty and contain no duplicates."""
    items = tuple(values)
    if not items:
        raise InputError(f"{name} is empty; pass at least one value.")
    seen_items = set()
    for item in items:
        if item in seen_items:
            raise InputError(f"{name} contains {item!r} twice; remove the duplicate.")
        seen_items.add(item)
    return items


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Convert `value` to a tuple; a string or a scalar becomes a tuple of length 1."""
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def parse_toml(content: bytes) -> dict[str, Any]:
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError("The file is not UTF-8 text; save it as UTF-8.") from None
    except ValueError as error:  # also raised for an integer of thousands of digits
        raise InputError(f"The file is not valid TOML: {error}.") from None
    except RecursionError:
        raise _create_depth_error() from None
    _check_toml_limits("", document, 0)
    return document


def _check_toml_limits(key: str, value: Any, depth: int) -> None:
    if depth > _MAX_TOML_DEPTH:
        raise _create_depth_error()
    if isinstance(value, dict):
        for item_key, item in value.items():
            _check_toml_limits(item_key, item, depth + 1)
    elif isinstance(value, list):
        for item in value:
            _check_toml_limits(key, item, depth + 1)
    elif isinstance(value, int) and abs(value) >= 10**MAX_INTEGER_DIGITS:
        raise InputError(f"{key} has more than {MAX_INTEGER_DIGITS} digits. Use a smaller value.")


def _create_depth_error() -> InputError:
    return InputError(f"The file is nested more than {_MAX_TOML_DEPTH} levels deep. Flatten it.")


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # an integer beyond float64
        return False


def _format_bounds(minimum: float, maximum: float) -> str:
    return f"of at least {minimum}" if maximum == math.inf else f"between {minimum} and {maximum}"
