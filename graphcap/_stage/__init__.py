"""This package implements ``captured``: each instance's cache, and the choice of how a call is served."""
