"""The tracer: what a call's Python reads, writes and calls."""
