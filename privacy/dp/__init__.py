"""Differential privacy: the Gaussian mechanism, its queries, the accountant and the ledger."""
