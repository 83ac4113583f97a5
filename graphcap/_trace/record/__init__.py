"""Holds a call's device work back as ops, and runs it when it must."""
