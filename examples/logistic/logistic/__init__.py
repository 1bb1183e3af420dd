"""A standard Flower app that uses peerfit only for its strategy and one client mod."""
