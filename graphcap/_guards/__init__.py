"""Refs lead to what a step has read, and guards check that it is still the same."""
