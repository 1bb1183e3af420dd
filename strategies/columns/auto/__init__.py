"""The `auto` strategy on a column split (vertical federated learning)."""

from .protocol import STRATEGY

__all__ = ["STRATEGY"]
