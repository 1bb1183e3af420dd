"""A run's result as JSON, text, HTML and CSV."""
