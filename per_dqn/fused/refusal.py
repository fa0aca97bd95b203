"""How any part says that it can't stand in for the torch agent."""


class NotFusable(Exception):
    """The message says why. The run then uses torch."""
