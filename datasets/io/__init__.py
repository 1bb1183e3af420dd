"""Readers for CSV, Excel and Parquet files, column type inference, and a CSV writer."""
