"""`python -m easylaunch` is the `easylaunch` command."""

import sys

from easylaunch.cli.main import main

sys.exit(main())
