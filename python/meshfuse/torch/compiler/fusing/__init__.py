"""From an ATen graph to fusions, and the Python that calls them."""
