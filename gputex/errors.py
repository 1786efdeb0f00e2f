"""Exceptions and warnings. Every message names the cause and the remedy."""

import sys
import warnings


class GputexError(Exception):
    """Base class of the errors that the user can fix. Commands print them without a traceback.

    Examples
    --------
    >>> issubclass(InputError, GputexError)
    True
    """


class InputError(GputexError, ValueError):
    """An argument, setting, image or file is invalid. Subclass of :class:`ValueError`.

    Examples
    --------
    >>> import gputex
    >>> try:
    ...     gputex.set_config(memory_mb=0)
    ... except gputex.InputError as error:
    ...     print(error)
    memory_mb must be an integer of at least 1, got 0.
    """


class BackendError(GputexError, RuntimeError):
    """The selected backend cannot run on this machine. Subclass of :class:`RuntimeError`.

    Examples
    --------
    >>> issubclass(BackendError, GputexError)
    True
    """


class RemoteError(GputexError):
    """A request for a URL failed, also after any retries. The message has no credentials.

    Examples
    --------
    >>> issubclass(RemoteError, GputexError)
    True
    """


class GputexWarning(UserWarning):
    """The result is correct for the arguments, but is probably not the intended one.

    Examples
    --------
    >>> import gputex
    >>> with warnings.catch_warnings(record=True, action="always") as records:
    ...     levels = gputex.quantize([[0.1, 0.2]], value_range=(0, 256))
    >>> records[0].category.__name__
    'GputexWarning'
    """


def reraise_remote_error(error: BaseException | None) -> None:
    """Raise the `RemoteError` that is or caused `error`, if any: the file is then not corrupt."""
    while error:
        if isinstance(error, RemoteError):
            raise RemoteError(*error.args) from None
        error = error.__cause__ or error.__context__


def emit_warning(message: str) -> None:
    """Emit `message` as a GputexWarning, attributed to the first stack frame outside gputex."""
    frame, stack_level = sys._getframe(), 1
    while frame.f_back and frame.f_globals["__name__"].startswith(("gputex.", "contextlib")):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, GputexWarning, stacklevel=stack_level)
