"""Texture analysis and classification of image tiles, on the GPU or the CPU.

Public names are imported lazily, so importing gputex is fast and initializes neither CUDA nor
Numba.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
