"""easylaunch config"""

import json
import sys
from dataclasses import dataclass

from easylaunch.cli.arguments import Layers
from easylaunch.config.reference import json_schema
from easylaunch.config.render import to_toml
from easylaunch.idle import idle_keys
from easylaunch.schema import Config


@dataclass
class ShowConfig:
    """Check a config, and print it resolved as TOML."""

    layers: Layers
    explain: bool = False
    """Say where each value came from, and what it overrode."""
    schema: bool = False
    """Print the JSON Schema of config files instead, for editors."""

    def __call__(self) -> None:
        if self.schema:
            print(json.dumps(json_schema(Config), indent=2))
            return
        resolved = self.layers.resolve()
        for notice in resolved.notices:
            print(notice, file=sys.stderr)
        for idle in idle_keys(resolved):
            print(f"warning: {idle}", file=sys.stderr)
        for problem in resolved.config.training_problems():
            print(f"warning: training would refuse this: {problem}", file=sys.stderr)
        print(to_toml(resolved, explain=self.explain), end="")
