"""`python -m tilegrad` is the `tilegrad` command."""

import sys

from tilegrad.cli import main

if __name__ == "__main__":
    sys.exit(main())
