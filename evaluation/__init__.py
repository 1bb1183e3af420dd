"""Metrics, confidence intervals, baselines, explanations and data quality checks."""
