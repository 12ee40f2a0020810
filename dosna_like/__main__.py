"""`python -m dosna_like` is the `dosna-like` command."""

import sys

from dosna_like._cli import main

if __name__ == "__main__":
    sys.exit(main())
