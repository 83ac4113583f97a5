"""What a call does: its ops, its reads (guards) and its writes (effects)."""
