"""CPU emulation of CuPy, which runs the CUDA backend's Python code and kernels without a GPU."""
