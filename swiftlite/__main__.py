"""`python -m swiftlite`: the `swiftlite` program."""

import sys

from swiftlite.cli import main

if __name__ == "__main__":
    sys.argv[0] = "python -m swiftlite"
    main()
