"""These modules implement the ``graphcap`` command."""
