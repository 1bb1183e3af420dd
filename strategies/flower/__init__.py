"""Flower strategies that replace central aggregation with gossip. See docs/flower.md."""

from .admm import GossipADMM
from .averaging import GossipAvg
from .mod import gossip_mod

__all__ = ["GossipADMM", "GossipAvg", "gossip_mod"]
