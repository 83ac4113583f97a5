"""From ops to graphs: edges, layout, building and patching."""
