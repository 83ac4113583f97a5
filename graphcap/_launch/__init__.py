"""Scopes, stream policies and host operations."""
