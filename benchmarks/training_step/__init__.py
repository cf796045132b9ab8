"""The parts of beside_inductor.py."""
