#!/usr/bin/env python
"""Train or evaluate with Detectron2's usual flags. This is `d2ext train` under its usual name."""

import sys

from d2ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
