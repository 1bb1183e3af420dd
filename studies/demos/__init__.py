"""The demonstrations of `peerfit demo`. Each produces a terminal summary and an HTML page."""
