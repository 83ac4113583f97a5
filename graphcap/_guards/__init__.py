"""Paths to what a step reads, and the guards that check them."""
