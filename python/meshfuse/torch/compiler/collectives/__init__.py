"""PyTorch's functional collectives as steps of a fusion. docs/torch_collectives.md describes the whole."""
