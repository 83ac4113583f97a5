"""One module for each topic. Its ``BENCHMARKS`` each take a ``Bench`` and yield ``Row``s."""
