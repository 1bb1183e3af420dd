"""Privacy audits, privacy demonstrations and reproductions of the papers' experiments."""
