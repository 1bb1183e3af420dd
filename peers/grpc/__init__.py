"""The gRPC runtime, which connects peers that run in separate processes or on separate hosts.

Each peer opens one server-streaming RPC to each neighbour, and reads that neighbour's messages
from the response stream. Two neighbours therefore share two connections, one in each direction.
"""

import os

# gRPC reads these variables when it is first imported. Its logging is disabled because peerfit
# reports connection failures itself. "native" resolves host names with the system's resolver.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
