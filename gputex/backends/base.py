"""The device management interface, and the data types that all kernel groups share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

type Array = Any
"""A NumPy or CuPy array, depending on the backend."""
type Vectors = tuple[tuple[int, ...], ...]


class ThresholdTable(NamedTuple):
    """Quantization thresholds: the level of a value is the number of thresholds less than it.

    Plane ``p`` uses row ``p % rows``, so there is one row per channel or per plane. Levels are at
    least `min_levels`, the number of thresholds below the minimum of the pixel dtype.
    """

    thresholds: Array  # (rows, levels - 1), ascending, of the pixel dtype
    min_levels: Array  # (rows,) uint8


@dataclass(frozen=True)
class QuantizedPlanes:
    """Grayscale planes of equal shape. The level of a pixel is ``pixel * scale >> 8``.

    `scale` lets the pair loops read uint8 images directly, without a quantization pass.
    """

    pixels: Array  # (planes, rows, columns) uint8, contiguous
    valid: Array | None  # bool, of the same shape and layout
    scale: int = 256
    slice_height: int = 0  # nonzero if each plane is a volume of vertically stacked slices

    def __getitem__(self, plane_slice: slice) -> "QuantizedPlanes":
        valid = None if self.valid is None else self.valid[plane_slice]
        return replace(self, pixels=self.pixels[plane_slice], valid=valid)


class GatherSource(NamedTuple):
    """An image or volume to gather boxes from. Every array is contiguous."""

    pixels: Array  # (channels, slices, rows, columns)
    valid: Array | None  # bool, with the shape of `pixels`
    labels: Array | None  # (slices, rows, columns), unsigned


class BatchSlot(Protocol):
    """The resources of one batch in flight. Batches in different slots overlap."""

    def upload(self, array: Any) -> Array:
        """Start copying a host array to the backend; return it there, C-contiguous.

        An array in pinned memory must stay unchanged until `run` returns.
        """

    def run(self, compute: Callable[[], Array]) -> Any:
        """Call `compute`, wait once, and return its result on the host.

        The result is valid until the next `upload`.
        """


class Backend(Protocol):
    """Manages one device. `load_kernels` returns its implementation of a kernel protocol."""

    name: str
    description: str
    xp: Any
    """The array module: NumPy or CuPy, for backend-independent code without pixel loops."""
    chunk_bytes: int
    """Bytes of host input per batch."""
    min_chunk_bytes: int
    """The minimum batch size, in bytes, that justifies a separate slot."""
    max_concurrent_calls: int
    """Number of calls that a job should overlap to saturate the backend."""
    has_fast_float64: bool
    """Whether the uniform formula in float64 is faster than a search among thresholds."""
    size_classes_per_octave: int
    """Size classes per doubling of a box's side. Boxes of one class are padded to one shape."""

    def activate(self) -> AbstractContextManager[Any]:
        """Return a context that makes the device current and synchronizes it on exit."""

    def wrap_device_array(self, array: Any) -> Array:
        """Return another library's device `array` as an array of this backend, without copying."""

    def to_host(self, array: Array) -> Any: ...

    def get_free_bytes(self) -> float: ...

    def trim_caches(self, max_bytes: int) -> None:
        """Free cached device and pinned memory beyond `max_bytes`."""

    def get_slot_count(self, thread_count: int) -> int:
        """Return the number of batches of host input to keep in flight."""

    def enter_parallel_section(self, slot_count: int) -> AbstractContextManager[Any]:
        """Return a context that the calling thread holds while its slots are in use."""

    def acquire_slot(self, copy_thread_count: int) -> AbstractContextManager[BatchSlot]: ...

    def pin_memory(self, array: Any) -> AbstractContextManager[Any]:
        """Return a context in which views of a host `array` upload without a staging copy."""
