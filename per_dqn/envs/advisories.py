"""Until its caller has moved."""


def advisories(*_):
    return ()
