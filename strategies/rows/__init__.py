"""Strategies for peers that hold different rows (horizontal federated learning)."""
