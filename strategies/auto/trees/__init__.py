"""Federated decision tree ensembles."""
