"""The command line, on tyro. A command is a dataclass: its fields are its arguments, and their docstrings its help."""

import contextlib
import dataclasses
import itertools
import shlex
import sys
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union

import tyro
from tyro.constructors import (
    ConstructorRegistry,
    PrimitiveConstructorSpec,
    StructConstructorSpec,
    StructFieldSpec,
    StructTypeInfo,
)

from easylaunch.cli.arguments import Layers, is_positional, is_repeated, own_arguments, split, takes_config
from easylaunch.cli.commands import COMMANDS
from easylaunch.config.fields import Field, unwrap
from easylaunch.config.files import SUFFIXES
from easylaunch.config.imports import is_run_folder
from easylaunch.config.reference import Flag, built_in_flags, class_doc, field_doc, flags_of, placeholder
from easylaunch.config.tree import with_value
from easylaunch.config.values import FlagValues, choices, coerce
from easylaunch.errors import ConfigError, UsageError
from easylaunch.schema.config import Config
from easylaunch.schema.loading import resolve
from easylaunch.schema.stored import resolve_without_stored_code

_ABOUT = "Train models on JAX from one config. Try: easylaunch train --config quickstart"
_CONFIG = Flag(
    "config", "FILE", "A TOML, YAML, JSON or Python file, or a packaged name. Later files win, and flags win over all."
)
_WRITE_COMPLETION = "--tyro-write-completion"
_MARKERS = (tyro.conf.FlagCreatePairsOff, tyro.conf.OmitSubcommandPrefixes)


def parse(name: str, argv: list[str]) -> Any:
    """Builds the command `name` from its arguments."""
    command = COMMANDS[name]
    positional, own_flags, layers = split(command, argv)
    positionals = [one for one in own_arguments(command).values() if is_positional(one)]
    for argument in positionals[len(positional) :]:
        if argument.default is dataclasses.MISSING:
            raise UsageError(f"{argument.name.upper()} is missing. {field_doc(command, argument.name)}")
    args = [*itertools.chain(*own_flags.values()), "--", *positional]
    parsed, unexpected = _tyro(command, name, args, return_unknown_args=True)
    if unexpected:
        raise UsageError(f"unexpected argument {unexpected[0]!r}. {_advice(command, unexpected)}")
    # Only what was typed is passed on, since a model's generation config fills in the rest.
    values = {key: parsed[key] for key in (*own_flags, *(one.name for one in positionals))}
    return command(**values, layers=layers) if takes_config(command) else command(**values)


def _advice(command: type, unexpected: list[str]) -> str:
    if "prompt" in own_arguments(command) and not unexpected[0].endswith(SUFFIXES):
        return f"Did you mean --prompt {shlex.quote(' '.join(unexpected))}?"
    return f"Did you mean --config {unexpected[0]}?" if takes_config(command) else "--help lists what is taken."


def print_commands(group: list[str]) -> None:
    with contextlib.suppress(SystemExit):
        # With no help text for the choice of a command, tyro would search its own source for one, which is slow.
        commands: Any = Annotated[_subcommands(), tyro.conf.arg(help="")]
        _tyro(commands, "", [*group, "--help"], description=_ABOUT)


def print_help(name: str, argv: list[str]) -> None:
    """Prints the command's own arguments, and then the settings of the types that the config in `argv` chooses."""
    command = COMMANDS[name]
    with contextlib.suppress(SystemExit):
        _tyro(command, name, ["--help"], [_setting(_CONFIG)])
    if not takes_config(command):
        return
    sections: list[StructFieldSpec] = []
    for key, about, flags in flags_of(_config_for_help(command, argv)):
        fields = tuple(map(_setting, flags))
        sections += [StructFieldSpec(key, _Section, _Section(fields), about)] if key else fields
    print()
    with contextlib.suppress(SystemExit):  # A second call, since settings are spelled with underscores, as in files.
        about = "Every setting of the config is a flag too."
        _tyro(Layers, f"{name} --config FILE", ["--help"], sections, description=about, use_underscores=True)


def _config_for_help(command: type, argv: list[str]) -> Config:
    positional, _, layers = split(command, argv)
    runs = [Path(folder) for run in positional[:1] for folder in (run, run.rsplit("@", 1)[0])]
    saved = [str(file) for run in runs if is_run_folder(run) and (file := run / "config.toml").is_file()][:1]
    try:
        resolved = resolve_without_stored_code([*saved, *layers.files], layers.flags)
    except ConfigError as error:
        print(f"warning: the defaults are shown, because of this: {error}", file=sys.stderr)
        resolved = resolve()
    return resolved.config if ("run_dir",) in resolved.history else with_value(resolved.config, ("run_dir",), None)


def print_completion(shell: str) -> None:
    flags = [_CONFIG, *built_in_flags(Config).values()]
    if shell == "tcsh":
        print(_tcsh_completion(flags))
        return
    with contextlib.suppress(SystemExit):
        _tyro(_subcommands(), "", [_WRITE_COMPLETION, shell, "-"], list(map(_setting, flags)), use_underscores=True)


def _tcsh_completion(settings: list[Flag]) -> str:
    """tyro leaves tcsh to shtab, which finds no flags in tyro's subcommands."""
    own = [one for command in COMMANDS.values() for one in own_arguments(command).values() if not is_positional(one)]
    flags = {flag.key for flag in settings} | {one.name.replace("_", "-") for one in own}
    commands = {name.split()[0] for name in COMMANDS}
    rules = [f"p/1/({' '.join(sorted(commands))})/", f"c/--/({' '.join(sorted(flags))})/"]
    rules += [f"n/--{flag.key}/({' '.join(flag.options)})/" for flag in settings if flag.options]
    return f"complete easylaunch {shlex.join([*rules, 'n/*/f/'])}"


def _subcommands(group: str = "") -> Any:
    """The commands whose names start with `group`, as a union of tyro's subcommands."""
    members = []
    for word in dict.fromkeys(name.removeprefix(group).split()[0] for name in COMMANDS if name.startswith(group)):
        if command := COMMANDS.get(group + word):
            about = class_doc(command).split(". ")[0].rstrip(".")
        else:
            command, about = _subcommands(f"{word} "), "Prepare or preview the data, or train a tokenizer"
        members.append(Annotated[command, tyro.conf.subcommand(word, description=about, prefix_name=False)])
    return Union[tuple(members)]  # noqa: UP007


@dataclasses.dataclass(frozen=True)
class _Section:
    """A section of the config, which tyro draws as one group of flags."""

    fields: tuple[StructFieldSpec, ...]


def _setting(flag: Flag) -> StructFieldSpec:
    """A setting for help or completion. Its value is never parsed by tyro, so its type and default are stand-ins."""
    kind, default = (Literal[flag.options], flag.options[0]) if flag.options else (str, "")
    shown = tyro.conf.arg(metavar=flag.placeholder, help_behavior_hint=flag.default)
    return StructFieldSpec(flag.key, Annotated[kind, shown], default, flag.doc)  # type: ignore[arg-type]


def _value(spelled: str, hint: Any, lists_choices: bool) -> Any:
    """The type of a value that has the same spellings, units, bounds and errors as in a config."""

    def convert(values: list[str]) -> Any:
        try:
            return coerce(FlagValues(values), hint)
        except ValueError as error:
            raise UsageError(f"{spelled} {values[0]} {error}.") from None

    spec = PrimitiveConstructorSpec(
        nargs=1,
        metavar=placeholder(hint),
        instance_from_str=convert,
        is_instance=lambda value: True,
        str_from_instance=lambda value: [str(value)],
        choices=tuple(choices(hint)) if lists_choices and choices(hint) else None,
    )
    return Annotated[hint, spec]


def _own_argument(command: type, argument: Field, lists_choices: bool) -> StructFieldSpec:
    hint: Any = argument.hint
    flag = f"--{argument.name.replace('_', '-')}"
    if is_positional(argument):
        hint = _value(argument.name.upper(), hint, lists_choices) if choices(hint) else hint
        hint = Annotated[hint, tyro.conf.PositionalMetavarFromFieldName, tyro.conf.DisallowNone]
    elif is_repeated(argument):
        items = types.GenericAlias(tuple, (_value(flag, typing.get_args(unwrap(hint)[0])[0], lists_choices), ...))
        hint = Annotated[items, tyro.conf.UseAppendAction]
    elif hint is not bool:
        hint = _value(flag, hint, lists_choices)
    default = tyro.MISSING if argument.default is dataclasses.MISSING else argument.default
    return StructFieldSpec(argument.name, hint, default, lambda: field_doc(command, argument.name))


def _tyro(target: Any, name: str, args: list[str], settings: Sequence[StructFieldSpec] = (), **options: Any) -> Any:
    """Calls tyro. A command comes back as a dict of its own arguments, and its `Layers` are shown as `settings`."""
    registry, is_completion = ConstructorRegistry(), args[0] == _WRITE_COMPLETION

    @registry.struct_rule
    def fields(info: StructTypeInfo) -> StructConstructorSpec | None:
        if info.type is _Section:
            return StructConstructorSpec(dict, info.default.fields)
        if info.type is Layers:
            return StructConstructorSpec(dict, tuple(settings))
        if info.type in COMMANDS.values():
            own = [_own_argument(info.type, one, is_completion) for one in own_arguments(info.type).values()]
            if takes_config(info.type):  # A command's own flag hides a setting of the same name.
                own += [setting for setting in settings if setting.name not in own_arguments(info.type)]
            return StructConstructorSpec(dict, tuple(own))
        return None

    prog = f"easylaunch {name}".strip()
    return tyro.cli(target, prog=prog, args=args, config=_MARKERS, registry=registry, **options)
