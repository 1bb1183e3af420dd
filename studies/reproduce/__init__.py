"""The experiments of `peerfit reproduce`, which recompute both papers' tables and figures."""
