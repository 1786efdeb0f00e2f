"""A device array backed by NumPy that, like CuPy, rejects mixed host and device operands."""

import numpy as np

from . import runtime

# A subset of CuPy's API, with the same arguments. test_shim.py checks the names against CuPy.
FUNCTION_NAMES = """
abs arange ascontiguousarray broadcast_to clip concatenate cumsum empty exp eye flatnonzero floor
full isfinite isinf isnan linalg log log2 maximum minimum ones searchsorted sort sqrt stack
take_along_axis where zeros
"""
METHOD_NAMES = """
all any argmax argmin argsort astype copy max min ravel reshape sum swapaxes T transpose view
"""
_PROPERTY_NAMES = "dtype flags itemsize nbytes ndim shape size strides"


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values):
        self._values = np.asarray(values)
        self.device = runtime.Device()
        self.write_event = runtime.get_current_stream().record_event()

    def __getattr__(self, name):
        if name in _PROPERTY_NAMES.split():
            return getattr(self._values, name)
        if name not in METHOD_NAMES.split():
            raise AttributeError(name)
        attribute = getattr(unwrap_arrays(self), name)
        return wrap_numpy_function(attribute) if callable(attribute) else ndarray(attribute)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use .get()")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return wrap_numpy_function(getattr(ufunc, method))(*inputs, **options)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __getitem__(self, index):
        result = ndarray(unwrap_arrays(self)[unwrap_arrays(index, allows_host=True)])
        if not np.may_share_memory(result._values, self._values):
            runtime.record_operation("getitem")
        return result

    def __setitem__(self, index, value):
        unwrap_arrays(self)[unwrap_arrays(index, allows_host=True)] = unwrap_arrays(value)
        runtime.record_operation("setitem")

    def get(self, stream=None, order="C", out=None, blocking=True):
        runtime.check_stream_order(self.write_event, stream or runtime.get_current_stream())
        runtime.record_operation("download", stream)
        if out is None:
            (stream or runtime.get_current_stream()).synchronize()
            return self._values.copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        values = self._values.copy()
        (stream or runtime.get_current_stream()).enqueue(lambda: np.copyto(out, values), blocking)
        return out

    def set(self, host_array, stream=None):
        assert (host_array.shape, host_array.dtype) == (self.shape, self.dtype)
        self._values[...] = host_array
        runtime.record_operation("upload", stream)
        self.write_event = (stream or runtime.get_current_stream()).record_event()
        (stream or runtime.get_current_stream()).enqueue_buffer_check(host_array)


def unwrap_arrays(value, allows_host=False):
    if isinstance(value, ndarray):
        if value.device.id != runtime.getDevice():
            raise ValueError("The array is not on the current device")
        runtime.check_stream_order(value.write_event, runtime.get_current_stream())
        return value._values
    if isinstance(value, np.ndarray) and not allows_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, tuple | list):
        return type(value)(unwrap_arrays(item, allows_host) for item in value)
    return value


def wrap_numpy_function(function):
    def call_function(*arguments, **options):
        options = {name: unwrap_arrays(value) for name, value in options.items()}
        with np.errstate(all="ignore"):
            result = ndarray(function(*unwrap_arrays(arguments), **options))
        if function is np.empty:
            result._values.reshape(-1).view(np.uint8)[:] = 0xA5
        elif not _is_view(result, arguments, function):
            runtime.record_operation(function.__name__)
        if result._values.base is None:
            runtime.track_allocation(result._values)
        return result

    return call_function


def _is_view(result, arguments, function):
    source = getattr(function, "__self__", None)
    if isinstance(source, np.ufunc):
        return False
    if not isinstance(source, np.ndarray):
        source = unwrap_arrays(arguments[0]) if arguments else None
    return isinstance(source, np.ndarray) and np.may_share_memory(result._values, source)


def asarray(values, dtype=None):
    if isinstance(values, ndarray):
        return values.astype(dtype or values.dtype, copy=False)
    if hasattr(values, "__cuda_array_interface__"):
        return values.shim_array
    array = np.array(values, dtype)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"Unsupported dtype {array.dtype}")
    runtime.record_operation("upload")
    return ndarray(array)
