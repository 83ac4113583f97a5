"""Loops and skips: the window plan, the lowerings and their two front doors."""
