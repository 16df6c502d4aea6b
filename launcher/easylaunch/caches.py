"""Where easylaunch keeps what it can make again: tokens and compiled programs."""

import os
from pathlib import Path


def cache_root() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("EASYLAUNCH_CACHE") or os.path.join(shared, "easylaunch")).expanduser().absolute()
