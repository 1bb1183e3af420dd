"""Flower integration: a message relay for simulations, and a site launcher for deployments."""
