"""The info command: prints the environment, the available components and the settings."""

import platform
from importlib.metadata import packages_distributions, version

from gputex import __version__
from gputex.cli import options
from gputex.cli.console import print_message, print_table
from gputex.config import config_context, get_settings_with_origins

_LIBRARIES = ("numpy", "numba", "cupy", "sklearn", "cv2", "tifffile", "pyarrow")


def print_info(backend: options.Backend = None, threads: options.Threads = None) -> None:
    """Show versions, backends, feature families, recipes and the effective settings."""
    from gputex.backends import choose_backend, get_cuda_error
    from gputex.families import FAMILIES
    from gputex.models.recipe import list_recipe_names

    distributions = packages_distributions()
    distribution_names = dict.fromkeys(
        name for library in _LIBRARIES for name in distributions.get(library, [])
    )
    print_message(
        f"gputex {__version__} on Python {platform.python_version()}, {platform.platform()}"
    )
    print_message(", ".join(f"{name} {version(name)}" for name in distribution_names))
    print_message("numpy backend: ready")
    cuda_error = get_cuda_error()
    print_message(
        f"cuda backend: {cuda_error or 'ready, on ' + choose_backend('cuda').description}"
    )
    print_message(f"Feature families: {', '.join(FAMILIES)}")
    print_message(f"Recipes: {', '.join(list_recipe_names())}")
    with config_context(backend=backend, threads=threads):
        settings = get_settings_with_origins()
        rows = [[name, str(value), origin] for name, (value, origin) in settings.items()]
        print_table(["Setting", "Value", "Source"], rows, is_numeric=False)
        print_message(f"Backend in use: {options.describe_backend()[0]}")
