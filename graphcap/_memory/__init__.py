"""The pool of temporaries and the per-graph arena."""
