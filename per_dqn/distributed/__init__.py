"""Ape-X: the same parts, with actors in other processes."""
