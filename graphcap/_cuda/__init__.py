"""The CUDA driver, behind one small interface."""
