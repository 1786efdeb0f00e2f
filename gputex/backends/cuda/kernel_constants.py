"""Constants that both Python and CUDA code use.

The loader defines each entry of SHARED_MACROS whose name occurs in a kernel's source.
"""

from collections.abc import Iterable

from gputex.backends.protocols import pyramid_config
from gputex.backends.protocols.classifiers import UNLABELED
from gputex.backends.protocols.edge_config import (
    BORDER_WIDTH,
    MAX_BITSET_SIDE,
    NO_LINE_DISTANCE,
    UNREACHABLE,
)
from gputex.backends.protocols.laws_statistics import LAWS_STATISTIC_COUNT, LawsStatistic
from gputex.backends.protocols.pair_config import FEATURES, LINEAR_SUMS, RequiredSums
from gputex.backends.protocols.quantiles import GAP_OFFSET

WARP_SIZE = 32
PAIR_GROUP_SIZE = 8
"""Pixels per 16-byte vector in the shared-memory tile of the pair kernels."""
QUANTIZATION_GROUP_SIZE = 8
"""Pixels per thread in the quantization and validity kernels."""
LAWS_STRIP_HEIGHT = 32
"""Rows of mask responses per thread."""
BITS_PER_STATISTIC = 4
"""Width of each statistic in the `packed_statistics` kernel argument."""
EDGE_KEY_COUNT = 4096
"""Bins of the histogram that equalizes a tile before edge detection."""
GAP_PASS_COUNT = 5
"""Passes that fill the gaps in edges."""
PRODUCT_THREAD_COUNT = 256
"""Threads per block of the matrix product kernel."""


def format_feature_list(names: Iterable[str]) -> str:
    """Return `names` as enumerators of the CUDA `Feature` enum. `asm` is a C++ keyword."""
    return ",".join("asm_" if name == "asm" else name for name in names)


SHARED_MACROS: dict[str, float | str] = {
    "WARP_SIZE": WARP_SIZE,
    "PAIR_GROUP_SIZE": PAIR_GROUP_SIZE,
    "QUANTIZATION_GROUP_SIZE": QUANTIZATION_GROUP_SIZE,
    "LAWS_STRIP_HEIGHT": LAWS_STRIP_HEIGHT,
    "LAWS_STATISTIC_COUNT": LAWS_STATISTIC_COUNT,
    "BITS_PER_STATISTIC": BITS_PER_STATISTIC,
    "EDGE_KEY_COUNT": EDGE_KEY_COUNT,
    "GAP_PASS_COUNT": GAP_PASS_COUNT,
    "BORDER_WIDTH": BORDER_WIDTH,
    "UNREACHABLE": UNREACHABLE,
    "NO_LINE_DISTANCE": NO_LINE_DISTANCE,
    "MAX_BITSET_SIDE": MAX_BITSET_SIDE,
    "PRODUCT_THREAD_COUNT": PRODUCT_THREAD_COUNT,
    "UNLABELED": UNLABELED,
    "GAP_OFFSET": GAP_OFFSET,
    "ENERGY_OFFSET": pyramid_config.ENERGY_OFFSET,
    "LAPLACIAN_OFFSET": pyramid_config.LAPLACIAN_OFFSET,
    "MEAN_OFFSET": pyramid_config.MEAN_OFFSET,
    "VARIANCE_OFFSET": pyramid_config.VARIANCE_OFFSET,
    "CORRELATION_SCALE": pyramid_config.CORRELATION_SCALE,
    "CELL_SIZE": pyramid_config.CELL_SIZE,
    "WINDOW_ENERGY_OFFSET": pyramid_config.WINDOW_ENERGY_OFFSET,
    "HARMONIC_OFFSET": pyramid_config.HARMONIC_OFFSET,
    "TENSOR_FEATURE_COUNT": pyramid_config.TENSOR_FEATURE_COUNT,
    "FEATURE_ENUMERATORS": format_feature_list(FEATURES),
    "SUM_ENUMERATORS": ",".join(str(flag.name) for flag in RequiredSums),  # in order of bit index
    "TERM_ENUMERATORS": ",".join(str(flag.name) for flag in LINEAR_SUMS),
    "LAWS_STATISTIC_ENUMERATORS": ",".join(member.name for member in sorted(LawsStatistic)),
}
