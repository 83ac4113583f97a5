"""Warp's internals, and what graphcap knows of its types, functions and native library."""
