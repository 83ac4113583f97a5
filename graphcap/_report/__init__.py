"""This package makes what users read about their stages: ``stats``, ``report``, ``explain`` and pictures."""
