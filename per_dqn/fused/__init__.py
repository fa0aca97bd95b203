"""The compiler from an agent's PyTorch to CPU kernels. docs/compiler.md follows one update."""

from per_dqn.fused.backend import fuse
from per_dqn.fused.refusal import NotFusable

__all__ = ["NotFusable", "fuse"]
