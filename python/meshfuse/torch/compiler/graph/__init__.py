"""Questions about a traced graph, which every later stage asks."""
