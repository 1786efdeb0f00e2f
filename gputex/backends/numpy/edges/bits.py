"""Operations on pixel rows that are packed into 64-bit words."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline

_PACK_MULTIPLIER = np.uint64(0x0102040810204080)  # packs eight bytes of 0 or 1 into the top byte
_trailing_zeros: Any = trailing_zeros


@compile_inline
def find_lowest_set_bit(word: np.uint64) -> int:
    return np.int64(_trailing_zeros(word))


@compile_inline
def pack_bits(flag_words: Array) -> np.uint64:
    """Return one bit for each of the 64 bytes, each 0 or 1, in the first eight `flag_words`."""
    bits = np.uint64(0)
    for index in range(8):
        bits |= (flag_words[index] * _PACK_MULTIPLIER >> np.uint64(56)) << np.uint64(8 * index)
    return bits


@compile_inline
def count_set_bits(word: np.uint64) -> int:
    """Return the population count of `word`. LLVM compiles this idiom to one instruction."""
    word -= word >> np.uint64(1) & np.uint64(0x5555555555555555)
    pair_mask = np.uint64(0x3333333333333333)
    word = (word & pair_mask) + (word >> np.uint64(2) & pair_mask)
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64(word * np.uint64(0x0101010101010101) >> np.uint64(56))
