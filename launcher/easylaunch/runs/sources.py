"""The run's copies of the user's Python files, which let it resume anywhere."""

import hashlib
import os
from pathlib import Path
from typing import Any

from easylaunch.config import modules
from easylaunch.config.code import users_files
from easylaunch.config.merge import Resolved
from easylaunch.config.units import shown_path
from easylaunch.runs.folder import SOURCES, RunFolder


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Sources:
    """The recipes, the files of the user's classes, and the neighbours that those import."""

    def __init__(self, resolved: Resolved[Any], folder: RunFolder) -> None:
        self.folder, self.recipes = folder, resolved.recipes
        self.names: dict[str, str] = {}
        """Each file's name in the run folder."""
        for origin in users_files(resolved):
            self._add(*origin)
        self.contents = {name: Path(file).read_bytes() for file, name in self.names.items()}

    def _add(self, main: str, root: str) -> None:
        inside = Path(root).is_relative_to(self.folder.path / SOURCES)
        base = str(self.folder.path / SOURCES) if inside else root
        relative = {file: os.path.relpath(file, base) for file in modules.neighbours(main, root)}
        place, number = SOURCES, 1
        # Files from different folders may share a name.
        while any(
            name == f"{place}/{one}" and other != file
            for file, one in relative.items()
            for other, name in self.names.items()
        ):
            number += 1
            place = f"{SOURCES}/{number}"
        self.names = {
            file: f"{place}/{name}" for file, name in relative.items() if not name.startswith("..")
        } | self.names

    def name(self, file: str) -> str:
        return self.names.get(file, file)

    def changes(self, recorded: dict[str, Any], going_on: bool = True) -> list[str]:
        found, outcome = [], "It goes on with the new code." if going_on else "To train with it, add --overwrite."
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
        """Gives the new record. A copy that is replaced stays, marked with the last step that it served."""
        record = dict(recorded)
        for file, name in self.names.items():
            content, is_copy = self.contents[name], Path(file) == self.folder.path / name
            old = self.folder.read(name) if self.folder.has(name) else None
            if old != content:
                if old is not None and step:
                    self.folder.write(f"{name}.until-{step}", old)
                self.folder.write(name, content)
            origin = recorded[name]["origin"] if is_copy and name in recorded else file
            is_recipe = file in self.recipes or recorded.get(name, {}).get("recipe", False)
            record[name] = {"sha256": _hash(content), "origin": origin, "recipe": is_recipe}
        return record
