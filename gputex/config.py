"""Settings, in order of precedence: code, GPUTEX_* variables, gputex.toml, the defaults."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import Any

from gputex.errors import InputError
from gputex.validation import parse_toml, validate_choice, validate_integer

BACKENDS = ("auto", "cuda", "numpy")
CONFIG_FILE = "gputex.toml"
DEFAULTS: dict[str, Any] = {"backend": "auto", "threads": 0, "memory_mb": 2048}
MAX_THREADS = 1024

_process_settings: dict[str, Any] = {}
_context_settings: ContextVar[Mapping[str, Any]] = ContextVar(
    "gputex", default=MappingProxyType({})
)


def set_config(**settings: Any) -> None:
    """Change settings for the entire process. Pass ``None`` to remove an override.

    Parameters
    ----------
    backend : {"auto", "cuda", "numpy"}, default "auto"
        ``"auto"`` selects a usable GPU, and otherwise the CPU. ``"cuda"`` never falls back.
    threads : int, default 0
        Number of compute threads, and of processes that decode files. 0 means one per core.
    memory_mb : int, default 2048
        Working memory, in MiB, for the chunks in progress, on the host or the device.

    Examples
    --------
    >>> set_config(memory_mb=512)
    >>> get_config()["memory_mb"]
    512
    >>> set_config(memory_mb=None)
    """
    _process_settings.update(_validate_settings(settings))


@contextmanager
def config_context(**settings: Any) -> Iterator[None]:
    """Override settings inside a ``with`` block, in the current thread only.

    Parameters
    ----------
    **settings
        `backend`, `threads` and `memory_mb`, as in :func:`set_config`. ``None`` leaves a setting
        unchanged.

    Returns
    -------
    context manager
        Restores the previous settings on exit.

    Examples
    --------
    >>> with config_context(backend="numpy"):
    ...     get_config()["backend"]
    'numpy'
    """
    overrides = {
        name: value for name, value in _validate_settings(settings).items() if value is not None
    }
    token = _context_settings.set({**_context_settings.get(), **overrides})
    try:
        yield
    finally:
        _context_settings.reset(token)


def get_config() -> dict[str, Any]:
    """Return the effective settings.

    Returns
    -------
    settings : dict
        The value of each parameter of :func:`set_config`. In order of precedence, it comes from
        :func:`config_context`, :func:`set_config`, a ``GPUTEX_*`` environment variable,
        ``gputex.toml`` in the working directory, or the default.

    Examples
    --------
    >>> sorted(get_config())
    ['backend', 'memory_mb', 'threads']
    """
    return {name: value for name, (value, _) in get_settings_with_origins().items()}


def get_settings_with_origins() -> dict[str, tuple[Any, str]]:
    file_settings = _read_config_file()
    return {name: _resolve_setting(name, file_settings) for name in DEFAULTS}


def resolve_thread_count(thread_setting: int) -> int:
    if thread_setting:
        return thread_setting
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _resolve_setting(name: str, file_settings: dict[str, Any]) -> tuple[Any, str]:
    """Return the effective value of the setting `name`, and its origin."""
    for overrides in (_context_settings.get(), _process_settings):
        if overrides.get(name) is not None:
            return overrides[name], "code or option"
    variable_name = f"GPUTEX_{name.upper()}"
    if text := os.environ.get(variable_name, "").strip():
        try:
            return _validate_setting(name, int(text) if text.isdecimal() else text), variable_name
        except InputError as error:
            raise InputError(f"{variable_name}: {error}") from None
    if name in file_settings:
        return file_settings[name], CONFIG_FILE
    return DEFAULTS[name], "default"


def _read_config_file() -> dict[str, Any]:
    if not os.path.isfile(CONFIG_FILE):
        return {}
    try:
        return _validate_settings(parse_toml(Path(CONFIG_FILE).read_bytes()))
    except InputError as error:
        raise InputError(f"{CONFIG_FILE}: {error}") from None


def _validate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: _validate_setting(name, value) for name, value in settings.items()}


def _validate_setting(name: str, value: Any) -> Any:
    validate_choice("setting", name, DEFAULTS)
    if value is None:
        return None
    if name == "backend":
        return validate_choice(
            "backend", value.lower() if isinstance(value, str) else value, BACKENDS
        )
    if name == "threads":
        return validate_integer(name, value, 0, MAX_THREADS)
    return validate_integer(name, value, 1)
