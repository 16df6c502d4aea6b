"""Separates a command's own arguments, which tyro parses, from the layers of its config.

A setting's flag stays unparsed until the lower layers have chosen its section's type, which decides what it means.
"""

import difflib
import os
import typing
from dataclasses import dataclass, field

import tyro

from easylaunch.config.fields import Field, fields_of, unwrap
from easylaunch.config.merge import Resolved
from easylaunch.config.synonyms import synonym_of
from easylaunch.config.values import FlagValues, describe
from easylaunch.errors import UsageError, did_you_mean
from easylaunch.schema.config import Config
from easylaunch.schema.loading import resolve
from easylaunch.schema.stored import require_trusted_configs

SEVERAL = "several"
"""Marks a repeatable flag that also takes several values at once."""


@dataclass
class Layers:
    """The config on a command line: --config files, then flags. A command takes one through a field of this type."""

    files: list[str] = field(default_factory=list)
    flags: list[tuple[str, FlagValues]] = field(default_factory=list)

    def resolve(self) -> Resolved[Config]:
        return resolve(self.files, self.flags)

    def resolve_trusted(self, trust_code: bool) -> Resolved[Config]:
        """Resolves the config for a command that does not train. A stored run's code runs only if it is trusted."""
        require_trusted_configs(self.files, trust_code)
        return resolve(self.files, self.flags, trust_code=trust_code)


def is_positional(argument: Field) -> bool:
    return tyro.conf.Positional in unwrap(argument.hint)[1]


def is_repeated(argument: Field) -> bool:
    return typing.get_origin(unwrap(argument.hint)[0]) is tuple


def own_arguments(command: type) -> dict[str, Field]:
    return {name: argument for name, argument in fields_of(command).items() if argument.hint is not Layers}


def takes_config(command: type) -> bool:
    return "layers" in fields_of(command)


def groups(argv: list[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Splits the command line into the arguments before any flag, and each flag with the values after it."""
    leading: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    for argument in argv:
        if argument.startswith("--") and len(argument) > 2:
            flag, equals, value = argument.partition("=")
            flags.append((flag, [value] if equals else []))
        elif flags:
            flags[-1][1].append(argument)
        else:
            leading.append(argument)
    return leading, flags


def split(command: type, argv: list[str]) -> tuple[list[str], dict[str, list[str]], Layers]:
    """Splits the command line into positional arguments, the command's own flags, and the config's files and flags.

    Each own flag that was typed comes with its arguments for tyro. There a flag is joined to its value by "=", so that
    a value such as a prompt may start with a dash.
    """
    declared, own, layers = own_arguments(command), dict[str, list[str]](), Layers()
    flags = {name: argument for name, argument in declared.items() if not is_positional(argument)}
    positional, typed = groups(argv)
    # The RUN argument may also come last, after a flag's value.
    if "run" in declared and not positional and typed and len(typed[-1][1]) > 1 and _is_run(argv[-1]):
        positional.append(typed[-1][1].pop())
    for flag, values in typed:
        if (name := flag[2:].replace("-", "_")) in flags:
            if flags[name].hint is bool:
                own[name] = [flag] if _take_switch(values) else []
            elif is_repeated(flags[name]):
                count = len(values) if SEVERAL in unwrap(flags[name].hint)[1] else 1
                own.setdefault(name, []).extend(f"{flag}={value}" for value in values[:count])
                del values[:count]
            elif values:
                own[name] = [f"{flag}={values.pop(0)}"]
            else:
                raise UsageError(f"{flag} needs {describe(flags[name].hint)}.")
            positional += values
        elif not takes_config(command):
            raise UsageError(f"unknown flag {flag}.{did_you_mean(name, flags, '--') or ' --help lists them.'}")
        elif name == "config" and not values:
            raise UsageError("--config needs a file, or a packaged name such as quickstart.")
        elif name == "config":
            layers.files += values
        elif not synonym_of(name) and (near := difflib.get_close_matches(name, [*flags, "config"], 1, 0.8)):
            raise UsageError(f"unknown flag {flag}. Did you mean --{near[0]}?")
        else:
            layers.flags.append((flag, FlagValues(values)))
    return positional, own, layers


def _take_switch(values: list[str]) -> bool:
    """Whether a switch is on. A "true" or "false" after it is its value, and is removed from `values`."""
    if values and values[0].lower() in ("true", "false"):
        return values.pop(0).lower() == "true"
    return True


def _is_run(path: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, "run.json")) for folder in (path, path.rsplit("@", 1)[0]))
