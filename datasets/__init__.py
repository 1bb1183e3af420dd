"""In-memory tables and datasets: schemas, labels, joins, partitioning and built-in data."""
