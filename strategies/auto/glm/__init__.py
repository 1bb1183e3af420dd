"""A Bayesian generalised linear model, fitted by Newton's method from aggregates."""
