"""A network namespace with only a loopback. Gloo, the storage servers and their clients can reach nothing else."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from typing import Self

_SET_FLAGS, _SET_ADDRESS, _UP = 0x8914, 0x8916, 0x41


class Network:
    """`enter` goes before a command that is to run inside. With `--mount` after it, that gets private mounts too."""

    def __enter__(self) -> Self:
        is_root = os.geteuid() == 0
        command = ["unshare", *([] if is_root else ["--map-root-user"]), "--net", "--mount", sys.executable, __file__]
        self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._keeper.stdout or not self._keeper.stdout.readline():
            raise PermissionError("The kernel allows this user no network namespace.")
        user = [] if is_root else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", f"--target={self._keeper.pid}", *user, "--net"]
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.communicate()


if __name__ == "__main__":
    fcntl.ioctl(socket.socket(), _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    # With 127.0.0.1 alone, getaddrinfo takes the machine for one without IPv4, and Slurm finds no address.
    second = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
    fcntl.ioctl(socket.socket(), _SET_ADDRESS, second)
    print("up", flush=True)
    sys.stdin.read()
