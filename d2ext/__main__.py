"""`python -m d2ext`, which is also how `torchrun -m d2ext` starts it."""

import sys

from d2ext.cli import main

if __name__ == "__main__":
    sys.exit(main())
