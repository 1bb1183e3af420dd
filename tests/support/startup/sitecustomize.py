"""Apply pytest's DeprecationWarning filter in the Python processes that tests start."""

import warnings

warnings.filterwarnings("error", category=DeprecationWarning, module=r"peerfit\.")
