"""Estimation of row counts, column distributions and the target's scale."""
