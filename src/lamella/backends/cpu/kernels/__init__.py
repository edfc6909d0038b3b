"""The kernel generators: one file an algorithm."""
