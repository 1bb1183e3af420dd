"""Distributed optimisation over a peer-to-peer topology: average consensus and ADMM variants."""
