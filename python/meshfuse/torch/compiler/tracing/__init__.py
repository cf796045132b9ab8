"""From the graph that Dynamo captured to forward and backward graphs of ATen ops, and the cache of those."""
