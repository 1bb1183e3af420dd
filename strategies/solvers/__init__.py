"""Optimisation routines that run on one machine."""
