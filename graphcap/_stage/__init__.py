"""Stages: the phase machine, the per-instance cache, the decorator and its reports."""
