"""Holds what surrounds a call: scopes, streams, the caller, and the memory of temporaries."""
