"""The entry point of `python -m peerfit.cli`."""

from .main import main

if __name__ == "__main__":
    main()
