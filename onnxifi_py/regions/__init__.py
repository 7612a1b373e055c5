"""What the planner and the executor share: the cut, regions, offload nodes, pieces and blame."""
