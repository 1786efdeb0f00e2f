"""One protocol per group of kernels. Each backend implements it as a module of the same name."""
