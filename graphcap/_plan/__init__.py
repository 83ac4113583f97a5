"""Serving a call on graphs: capturing a plan, replaying it, following, and verifying."""
