"""Lowering: the passes that turn a trace into what a replay runs."""
