"""Rewrites of an ATen graph, before it is cut into fusions."""
