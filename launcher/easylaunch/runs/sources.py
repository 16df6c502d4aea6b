"""The run's copies of the user's Python files, which let it resume anywhere."""

import hashlib
import os
from pathlib import Path
from typing import Any

from easylaunch.config import modules
from easylaunch.config.code import installed_classes, recipes_of, users_files
from easylaunch.config.functions import is_task_file
from easylaunch.config.merge import Resolved
from easylaunch.config.units import shown_path
from easylaunch.runs import trust
from easylaunch.runs.folder import SOURCES, RunFolder


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_original(name: str, entry: dict[str, Any]) -> bool:
    """Whether a file in sources/ is the user's original rather than a copy. `entry` is its entry in run.json."""
    return bool(entry.get("is_original", entry["origin"].endswith(f"/{name}")))


class Sources:
    """The files that a run copies: recipes, the files of the user's classes, and the local modules they import."""

    def __init__(self, resolved: Resolved[Any], folder: RunFolder) -> None:
        self.folder = folder
        self.recipes = recipes_of(resolved)
        self.names: dict[str, str] = {}
        """Each file's name in the run folder."""
        for origin in users_files(resolved):
            self._add(*origin)
        self.contents = {name: Path(file).read_bytes() for file, name in self.names.items()}
        # Resolving the config has run them, so their copies need no --trust-code.
        by_name = [*installed_classes(resolved), *filter(is_task_file, resolved.config.eval.tasks)]
        trust.remember([*self.contents.values(), *(name.encode() for name in by_name)])

    def _add(self, main: str, root: str) -> None:
        inside = Path(root).is_relative_to(self.folder.path / SOURCES)
        base = str(self.folder.path / SOURCES) if inside else root
        relative = {file: os.path.relpath(file, base) for file in modules.neighbours(main, root)}
        subfolder, index = SOURCES, 1
        # Files from different folders may share a name.
        while any(
            name == f"{subfolder}/{one}" and other != file
            for file, one in relative.items()
            for other, name in self.names.items()
        ):
            index += 1
            subfolder = f"{SOURCES}/{index}"
        added = {file: f"{subfolder}/{name}" for file, name in relative.items() if not name.startswith("..")}
        self.names = added | self.names

    def name(self, file: str) -> str:
        return self.names.get(file, file)

    def changes(self, recorded: dict[str, Any], going_on: bool = True) -> list[str]:
        found = []
        outcome = "It goes on with the new code." if going_on else "To train with it, add --overwrite."
        for file, name in self.names.items():
            if name not in recorded:
                continue
            origin = recorded[name]["origin"]
            if _hash(self.contents[name]) != recorded[name]["sha256"]:
                found.append(f"{shown_path(file)} has changed since the run last started. {outcome}")
            elif origin != file and os.path.isfile(origin) and Path(origin).read_bytes() != self.contents[name]:
                found.append(f"{shown_path(origin)} has changed, but the run uses its own copy, {shown_path(file)}.")
        return found

    def save(self, recorded: dict[str, Any], step: int) -> dict[str, Any]:
        """Copies the files into the run folder, and returns their new entries for run.json.

        A copy that is replaced is kept as NAME.until-STEP, with the last step that used it.
        """
        record = dict(recorded)
        for file, name in self.names.items():
            content = self.contents[name]
            is_copy = Path(file) == self.folder.path / name
            old = self.folder.read(name) if self.folder.has(name) else None
            if old != content:
                if old is not None and step:
                    self.folder.write(f"{name}.until-{step}", old)
                self.folder.write(name, content)
            origin = recorded[name]["origin"] if is_copy and name in recorded else file
            is_recipe = file in self.recipes or recorded.get(name, {}).get("recipe", False)
            record[name] = {"sha256": _hash(content), "origin": origin, "recipe": is_recipe}
            # The user's own file may lie where its copy would go.
            record[name]["is_original"] = is_copy and (name not in recorded or is_original(name, recorded[name]))
        return record
