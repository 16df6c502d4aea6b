"""One sshd that is two hosts: `first` at 127.0.0.1 and `second` at 127.0.0.2."""

import shlex
from pathlib import Path

from clusters.site import PROGRAMS, until

_SERVER = """
ListenAddress 127.0.0.1
ListenAddress 127.0.0.2
HostKey {root}/host
AuthorizedKeysFile {key}.pub
PidFile none
StrictModes no
PermitRootLogin prohibit-password
PasswordAuthentication no
PerSourcePenalties no
ForceCommand . {root}/login
"""
_CLIENT = """
Host first
  HostName 127.0.0.1
Host second
  HostName 127.0.0.2
Host stranger
  HostName 127.0.0.2
  HostKeyAlias stranger
Host *
  IdentityFile {key}
  UserKnownHostsFile {root}/known_hosts
"""
# sshd wants a user of its own and an empty folder. It gets both in private mounts.
_START = """
mount --bind "$1/passwd" /etc/passwd && mount -t tmpfs -o mode=755 none /var && mkdir /var/empty &&
exec "$2" -De -f "$1/sshd_config"
"""


def start(site):
    """Gives the user's ssh config. Logins have the site's environment as it is now, and `hosts` as their home."""
    root, key = site.folder / "ssh", Path(site.environment["HOME"], ".ssh", "google_compute_engine")
    home = site.folder / "hosts"
    for folder in (root, key.parent, home):
        folder.mkdir(0o700)
    for path in (root / "host", key):
        site.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
    (root / "known_hosts").write_text(f"127.0.0.1,127.0.0.2 {(root / 'host.pub').read_text()}")
    (root / "sshd_config").write_text(_SERVER.format(root=root, key=key))
    (root / "config").write_text(_CLIENT.format(root=root, key=key))
    (root / "passwd").write_text(f"root:x:0:0::{home}:/bin/bash\nsshd:x:65534:65534::/var/empty:/bin/false\n")
    theirs = site.environment | {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    exports = shlex.join(["export", *(f"{name}={value}" for name, value in theirs.items())])
    (root / "login").write_text(f'{exports}\nprintf "A banner with no end of line"\nexec $SSH_ORIGINAL_COMMAND\n')
    site.start("sshd", "unshare", "--mount", "sh", "-c", _START, "sh", root, PROGRAMS / "bin" / "sshd")
    until(lambda: not site.run("ssh", "-F", root / "config", "second", "true", check=False).returncode, 30, site.said)
    return root / "config"
