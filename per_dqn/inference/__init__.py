"""A policy apart from its run: loading, scoring and exporting it."""
