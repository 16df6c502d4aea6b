"""`python -m easylaunch` is the `easylaunch` command."""

import sys

from easylaunch.cli.process import run

sys.exit(run())
