"""Peer identities, the federation file, and the runtimes that execute peers' coroutines."""
