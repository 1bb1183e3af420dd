"""Links, topologies and collective operations between peers."""
