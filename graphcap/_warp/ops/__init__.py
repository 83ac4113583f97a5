"""The primitives: how each kind of op is issued, and which memory it touches."""
