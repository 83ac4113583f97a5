"""The only code that touches the internals of Warp, torch and CPython, or the CUDA driver."""
