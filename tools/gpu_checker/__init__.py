"""The pieces of tools/gpu_check. They need only the standard library, apart from the pytest plugin."""
