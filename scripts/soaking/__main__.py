import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from soaking.network import Network
from soaking.servers import ENVIRONMENT, servers

parser = argparse.ArgumentParser("scripts/soak", description="Breaks runs of two processes, and checks what is left.")
parser.add_argument("--faults", type=int, default=100, help="in all, shared among the kinds of storage")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--storage", nargs="+", choices=["disk", "gs", "s3"], default=["disk", "disk", "gs", "s3"])
parser.add_argument("--inside", help=argparse.SUPPRESS)
arguments = parser.parse_args()

if arguments.inside:
    from soaking.soak import soak

    os.chdir(arguments.inside)
    soak(arguments.faults, arguments.storage, arguments.seed)
else:
    with tempfile.TemporaryDirectory() as folder, Network() as network, servers(network.enter, Path(folder, "outage")):
        command = [*network.enter, "--mount", sys.executable, "-m", "soaking", "--inside", folder, *sys.argv[1:]]
        environment = os.environ | ENVIRONMENT | {"EASYLAUNCH_CACHE": f"{folder}/cache", "JAX_PLATFORMS": "cpu"}
        sys.exit(subprocess.run(command, env=environment).returncode)
