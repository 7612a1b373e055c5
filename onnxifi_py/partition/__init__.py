"""Ask the backends, cut the graph, and wrap the regions as offload nodes."""
