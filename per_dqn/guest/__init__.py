"""We are a guest in the user's process: all that touches process-wide state is here.

Environments, wrappers, callbacks and the caller run with the state that they have chosen, and our
own code does not depend on it. The floating-point mode is never set at all.
"""
