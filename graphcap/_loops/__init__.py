"""Loops and skips that the device decides: ``bounded_loop``, its lowerings and ``LaunchContext``."""
