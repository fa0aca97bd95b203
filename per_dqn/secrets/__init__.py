"""What counts as a secret, and the form in which settings and messages may be written."""

from per_dqn.secrets.detect import names_secret
from per_dqn.secrets.hiding import has_references, hidden, map_leaves, scrub, without_known
from per_dqn.secrets.marks import REFERENCE, are_comparable, is_hidden, may_be_equal

__all__ = [
    "REFERENCE",
    "are_comparable",
    "has_references",
    "hidden",
    "is_hidden",
    "map_leaves",
    "may_be_equal",
    "names_secret",
    "scrub",
    "without_known",
]
