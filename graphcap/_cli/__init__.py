"""What the ``graphcap`` command does."""
