"""From ops to graphs: build, schedule and patch."""
