"""Federated learning strategies, each implemented as the coroutine that one peer runs."""
