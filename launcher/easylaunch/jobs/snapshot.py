"""Takes a job's snapshot: copies of its config and code, which later edits do not change."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import os
import sys
import zipfile
from pathlib import Path
from typing import Any

from easylaunch.checkpoint.index import run_folder_of, split_reference
from easylaunch.config.fields import Role
from easylaunch.config.files import packaged
from easylaunch.config.merge import Resolved
from easylaunch.config.render import to_toml
from easylaunch.config.tree import PATH_KEYS, dotted, settings
from easylaunch.jobs.submission import SPEC, Submission
from easylaunch.objectives.built_in_rewards import model_named
from easylaunch.runs.folder import CONFIG, RunFolder
from easylaunch.runs.provenance import versions
from easylaunch.runs.sources import Sources
from easylaunch.schema.config import Config


def take_snapshot(resolved: Resolved[Config], resuming: bool = False, **spec: Any) -> Submission:
    """Builds a job's files in memory; `Submission.save` writes them. `spec` has further fields for job.json."""
    assert resolved.config.run_dir is not None
    run = RunFolder(resolved.config.run_dir)
    submission = Submission(run)
    target = submission.target = resolved.config.submit.create(submission)
    sources = Sources(resolved, run)
    stored_recipes = run.recipes() if resuming else []
    files = {name: run.read(name) for name in stored_recipes} | sources.contents
    files[CONFIG] = to_toml(resolved, without=["run_dir"], file_name=sources.name).encode(errors="surrogateescape")
    if not target.shares_disk:
        files[f"easylaunch-{versions()['easylaunch']}-py3-none-any.whl"] = _wheel()
    spec |= {
        "name": submission.name,
        "run_dir": run.location,
        "resuming": resuming,
        "recipes": [*stored_recipes, *map(sources.name, resolved.recipes)],
        "files": list(files),
        "versions": versions(),
        "python": sys.executable,
        "directory": os.getcwd(),
    }
    submission.unsaved = {SPEC: json.dumps(spec, indent=2).encode() + b"\n", **files}
    return submission


def local_paths(config: Config) -> dict[str, list[str]]:
    """The local files and folders that the job must find, by key. Caches are left out, as the job can create them."""
    found = {}
    for setting in settings(config):
        is_path = setting.role is Role.LOCATION or setting.key[-1] in PATH_KEYS
        groups = setting.value.values() if setting.key == ("eval", "sets") else [setting.value]
        values = [one for group in groups for one in (group if isinstance(group, tuple) else [group])]
        if setting.key == ("objective", "rewards"):
            values, is_path = list(map(model_named, values)), True
        paths = [os.fspath(one) for one in values if isinstance(one, os.PathLike) or (is_path and isinstance(one, str))]
        if paths := [path for path in paths if path.startswith("/")]:
            found[dotted(setting.key)] = list(map(_without_step, paths))
    return found


def _without_step(path: str) -> str:
    """The folder of RUN@STEP. A file whose own name has an @ is left as it is."""
    return path if os.path.exists(path) or not run_folder_of(path) else split_reference(path)[0]


def _wheel() -> bytes:
    """Builds a wheel of the code that is running, however it was installed. The same code gives the same bytes."""
    distribution = importlib.metadata.distribution("easylaunch")
    files = dict[str, bytes]()
    for package in ("easylaunch", "easylaunch_kernels"):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        root = Path(spec.origin).parent
        paths = sorted([*root.rglob("*.py"), *root.rglob("*.sh")])
        files |= {f"{package}/{path.relative_to(root)}": path.read_bytes() for path in paths}
    for path in packaged().values():  # A recipe may build on one.
        files[f"easylaunch/packaged/{path.parent.name}/{path.name}"] = path.read_bytes()
    dist_info = f"easylaunch-{distribution.version}.dist-info"
    files[f"{dist_info}/METADATA"] = (distribution.read_text("METADATA") or "").split("\n\n")[0].encode() + b"\n"
    files[f"{dist_info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: easylaunch\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    digests = {name: base64.urlsafe_b64encode(hashlib.sha256(content).digest()) for name, content in files.items()}
    record = [f"{name},sha256={digests[name].decode().rstrip('=')},{len(files[name])}" for name in files]
    files[f"{dist_info}/RECORD"] = "\n".join([*record, f"{dist_info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
