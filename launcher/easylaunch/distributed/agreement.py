"""Checks, before the first step, that all the processes of a job are set up for the same run."""

import hashlib
import json
import secrets
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from easylaunch.config.fields import Role
from easylaunch.config.identity import comparable
from easylaunch.config.tree import PATH_KEYS, dotted, settings
from easylaunch.distributed.hosts import Hosts
from easylaunch.errors import RunError, UsageError
from easylaunch.runs.folder import RunFolder
from easylaunch.runs.provenance import versions

_PER_HOST_PATHS = (*PATH_KEYS, "cache_dir", "pretrained")
"""Settings whose paths may differ between hosts. The contents are compared instead."""
_VISIBLE_SECONDS = 10
"""How many seconds to wait for a network file system to show a new file."""


def check_same(hosts: Hosts, values: Mapping[str, Any], advice: str) -> None:
    """Checks that all processes have the same `values`. The error names the first that differs from the majority."""
    if hosts.count == 1:
        return
    text = json.dumps(values, sort_keys=True, default=str)
    digests = hosts.all_gather_object("agreement", hashlib.sha256(text.encode()).hexdigest())
    if len(set(digests)) == 1:
        return
    majority = digests.index(Counter(digests).most_common(1)[0][0])
    outlier = next(index for index, digest in enumerate(digests) if digest != digests[majority])
    gathered = hosts.all_gather_object(
        "agreement", [hosts.name, json.loads(text)] if hosts.index in (majority, outlier) else None
    )
    (majority_name, expected), (outlier_name, actual) = gathered[majority], gathered[outlier]
    keys = [key for key in sorted({*actual, *expected}) if actual.get(key) != expected.get(key)]
    lines = [f"  {key}: {_shown(actual.get(key))}, against {_shown(expected.get(key))}" for key in keys[:8]]
    raise UsageError("\n".join([f"{outlier_name} differs from {majority_name}:", *lines, advice]))


def _shown(value: Any) -> str:
    return json.dumps(value)[:80]


def check_config(hosts: Hosts, config: Any, **options: Any) -> None:
    if hosts.count == 1:
        return
    values = {
        dotted(one.key): comparable(one.plain, one)
        for one in settings(config)
        if one.key[0] != "distributed" and one.key[-1] not in _PER_HOST_PATHS and one.role is not Role.LOCATION
    }
    values |= {f"version of {name}": version for name, version in versions().items()}
    advice = "Give every process the same config and packages, or to run each alone, distributed.num_processes 1."
    check_same(hosts, values | options, advice)


def check_storage(hosts: Hosts, folder: RunFolder) -> None:
    """Checks that all processes share the run folder: each must see a file that the first one writes."""
    if hosts.count == 1:
        return
    name = f".probe-{secrets.token_hex(8)}"
    if hosts.is_first:
        try:
            folder.write(name, b"\n")
        except OSError as error:
            raise RunError(f"run_dir {folder} cannot be written: {error.strerror}. Give another.") from None
    try:
        name = hosts.all_gather_object("agreement", name)[0]
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not (is_visible := folder.has(name)) and time.monotonic() < deadline:
            time.sleep(0.2)
        reports = hosts.all_gather_object("agreement", None if is_visible else [hosts.name, folder.location])
    finally:
        if hosts.is_first:
            folder.remove(name)
    if unshared := list(filter(None, reports)):
        process, location = unshared[0]
        fault = f"run_dir {location} of {process} is not the storage that process 0 has"
        raise RunError(f"{fault}. Give a folder that all hosts share, or a gs:// or s3:// one.")
