"""How any part of the compiler says that it can't stand in for torch."""


class NotFusable(BaseException):
    """The message says why. It passes through the user's code, and past its `except Exception`."""
