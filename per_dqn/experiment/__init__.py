"""Settings in, a finished run out."""
