"""Describes the settings from their dataclasses: as `--help`, as a manual page and as a JSON Schema."""

import ast
import dataclasses
import functools
import itertools
import linecache
import sys
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from easylaunch.config.fields import (
    Bounds,
    Kinds,
    Role,
    alternatives,
    fields_of,
    marker,
    named_sections,
    section_class,
    unwrap,
)
from easylaunch.config.render import toml_value
from easylaunch.config.tree import Setting, dotted, settings
from easylaunch.config.values import choices, describe, is_switch, is_table, plain


@functools.cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    source = "".join(linecache.getlines(getattr(sys.modules.get(module), "__file__", None) or ""))
    return {
        (node.name, ast.unparse(field.target)): " ".join(str(after.value.value).split())
        for node in _classes(ast.parse(source))
        for field, after in itertools.pairwise(node.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }


def _classes(node: ast.AST) -> Iterator[ast.ClassDef]:
    for child in getattr(node, "body", []):
        if isinstance(child, ast.ClassDef):
            yield child
        yield from _classes(child)


def field_doc(cls: type, name: str) -> str:
    found = (_docstrings(base.__module__).get((base.__name__, name)) for base in cls.__mro__[:-1])
    section = section_class(fields_of(cls)[name].hint)
    return next(filter(None, found), class_doc(section) if section else "")


def class_doc(cls: type) -> str:
    # A dataclass without a docstring is given its signature as one.
    doc = cls.__doc__ or ""
    return "" if doc.startswith(f"{cls.__name__}(") else " ".join(doc.split("\n\n")[0].split())


def _default(value: Any, hint: Any) -> str:
    return "required" if value is dataclasses.MISSING else toml_value(plain(value, hint))


def placeholder(hint: Any) -> str:
    if options := choices(hint):
        others = []
        if is_switch(hint):
            others = ["true", "false"]
        elif "number" in describe(hint):
            others = ["INT"]
        elif str in alternatives(hint):
            others = ["NAME"]
        return "{" + ",".join(map(str, [*others, *options])) + "}"
    kind = describe(hint).split(" or ")[0].split(",")[0].removeprefix("a ")
    names = {"whole number": "INT", "hub id": "MODEL", "list": "ITEM...", "table": "KEY=VALUE...", "any value": "VALUE"}
    return "[BOOL]" if is_switch(hint) else names.get(kind, kind.upper())


class Flag(NamedTuple):
    """A setting as the command line's help and completion show it."""

    key: str
    placeholder: str
    doc: str
    default: str = ""
    options: tuple[str, ...] = ()


def flags_of(config: Any) -> Iterator[tuple[str, str, list[Flag]]]:
    """Yields each section's key, description and flags, for the types that `config` has chosen."""
    for section, group in itertools.groupby(settings(config), lambda setting: setting.key[:-1]):
        members = list(group)
        owner = members[0].owner
        flags = [flag for one in members for flag in _flags(one)]
        for name, field in fields_of(owner).items():
            if member := section_class(named_sections(field.hint)):
                flags.append(Flag(f"{name}.NAME.{{{','.join(fields_of(member))}}}", "VALUE", field_doc(owner, name)))
        yield dotted(section), class_doc(owner), flags
    for name, field in fields_of(type(config)).items():
        if (member := named_sections(field.hint)) and (kinds := marker(member, Kinds)):
            yield f"{name}.NAME", field_doc(type(config), name), [_type_flag(kinds)]


def _type_flag(kinds: Kinds, default: str = "") -> Flag:
    return Flag("type", "{" + ",".join([*kinds.built_in, "FILE.py:CLASS"]) + "}", "", default)


def _flags(setting: Setting) -> list[Flag]:
    name = setting.key[-1]
    hint = Any if setting.picks_class else setting.hint
    now = "" if setting.at_default else f"; now: {toml_value(setting.plain)}"
    default = f"(default: {_default(setting.default, hint)}{now})"
    if setting.picks_class:
        return [_type_flag(setting.hint, default)]
    if marker(hint, Kinds):
        return [Flag(f"{name}.type", "FILE.py:CLASS", field_doc(setting.owner, name), default)]
    if optional := section_class(hint):
        return [Flag(f"{name}.{{{','.join(fields_of(optional))}}}", "VALUE", class_doc(optional), default)]
    return [Flag(name, placeholder(hint), field_doc(setting.owner, name), default)]


def built_in_flags(section: type, prefix: str = "") -> dict[str, Flag]:
    """The flag of each dotted key in `section`, across all the built-in types."""
    found: dict[str, Flag] = {}
    for name, field in fields_of(section).items():
        key = prefix + name
        if kinds := marker(field.hint, Kinds):
            found[f"{key}.type"] = Flag(f"{key}.type", "TYPE", field_doc(section, name), options=tuple(kinds.built_in))
            for kind in kinds.built_in.values():
                found = built_in_flags(kind, f"{key}.") | found
        elif inner := section_class(field.hint):
            found |= built_in_flags(inner, f"{key}.")
        elif not named_sections(field.hint):
            options = [*(["true", "false"] if is_switch(field.hint) else []), *map(str, choices(field.hint))]
            found[key] = Flag(key, placeholder(field.hint), field_doc(section, name), options=tuple(options))
    return found


def markdown(cls: type, key: str = "", role: Role = Role.FIXED, shown: frozenset[str] = frozenset()) -> str:
    """A Markdown table of the keys of `cls` that are not in `shown`, followed by one for each nested section."""
    rows, sections = [], []
    for name, field in fields_of(cls).items():
        field_role = marker(field.hint, Role) or role
        member = named_sections(field.hint)
        path = f"{key}{name}.NAME" if member else f"{key}{name}"
        if name in shown:
            continue
        if (kinds := marker(member or field.hint, Kinds)) and not kinds.built_in:
            rows.append(f'| `{path}.type` | file.py:Class | `"none"` | {field_role.value} | {field_doc(cls, name)} |')
        elif kinds:
            sections.append(f"## {path}\n\n{field_doc(cls, name)} {_kinds_markdown(kinds, path, field_role)}")
        elif section := section_class(member or field.hint):
            sections.append(
                f"{'####' if key else '##'} {path}\n\n{class_doc(section)}\n\n"
                + markdown(section, f"{path}.", field_role)
            )
        else:
            default = f"`{_default(field.default, field.hint)}`"
            cells = f"`{path}`", describe(field.hint), default, field_role.value, field_doc(cls, name)
            rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    if rows:
        sections.insert(0, "\n".join(["| Key | Takes | Default | Role | Meaning |", "|---|---|---|---|---|", *rows]))
    return "\n\n".join(sections)


def _kinds_markdown(kinds: Kinds, path: str, role: Role) -> str:
    first, *others = kinds.built_in.values()
    shared = {
        name
        for name, field in fields_of(first).items()
        if others and all(fields_of(other).get(name) == field for other in others)
    }
    names = ", ".join(f"`{name}`" for name in kinds.built_in)
    parts = [f"`{path}.type` is one of {names}, or your own class ({(kinds.type_role or role).value})."]
    if shared:
        parts.append(markdown(first, f"{path}.", role, frozenset(fields_of(first)) - shared))
    for name, cls in kinds.built_in.items():
        bases = {other: base for other, base in kinds.built_in.items() if base is not cls and issubclass(cls, base)}
        inherited = {
            key for base in bases.values() for key, one in fields_of(base).items() if fields_of(cls)[key] == one
        }
        about = class_doc(cls) + "".join(f" It also has the keys of `{other}`." for other in bases)
        parts += [f"### {name}", about, markdown(cls, f"{path}.", role, frozenset(shared | inherited))]
    return "\n\n".join(filter(None, parts))


def json_schema(cls: type) -> dict[str, Any]:
    schema = _object_schema(cls)
    schema["properties"]["extends"] = {
        **_schema(str | list[str]),
        "description": "Lower layers, relative to this file.",
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema}


def _object_schema(cls: type) -> dict[str, Any]:
    properties = {}
    for name, field in fields_of(cls).items():
        properties[name] = {**_schema(field.hint), "description": field_doc(cls, name)}
        if field.default not in (None, dataclasses.MISSING) and not dataclasses.is_dataclass(field.default):
            properties[name]["default"] = plain(field.default, field.hint)
    return {"type": "object", "description": class_doc(cls), "properties": properties, "additionalProperties": False}


def _schema(hint: Any) -> dict[str, Any]:
    base = unwrap(hint)[0]
    options = alternatives(hint)
    if member := named_sections(hint):
        return {"type": "object", "additionalProperties": {"anyOf": [_schema(member), {"const": "none"}]}}
    if kinds := marker(hint, Kinds):
        # A layer need not name its `type`, so without one the keys of any built-in type are allowed.
        variants = [_object_schema(cls) for cls in kinds.built_in.values()]
        for name, variant in zip(kinds.built_in, variants, strict=True):
            variant["properties"]["type"] = {"const": name, "description": variant["description"]}
        own = {"type": "object", "properties": {"type": {"type": "string", "pattern": ":"}}, "required": ["type"]}
        if not variants:
            return {"anyOf": [{"type": "object"}, {"const": "none"}]}
        return {"anyOf": [*variants, own]}
    if len(options) > 1:
        return {"anyOf": [schema for option in options if (schema := _schema(option))]}
    if section := section_class(hint):
        return _object_schema(section)
    arguments = typing.get_args(base)
    if values := choices(hint) or (["none"] if base is type(None) else []):
        return {"enum": values}
    if is_table(hint):
        return {"type": "object", "additionalProperties": _schema(arguments[1])}
    if typing.get_origin(base) in (tuple, list):
        item = _schema(arguments[0])
        return {"anyOf": [{"type": "array", "items": item}, item]}
    kind = {bool: "boolean", int: "integer", float: "number", str: "string"}.get(base)
    bounds = dataclasses.astuple(marker(hint, Bounds) or Bounds())
    limits = zip(("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"), bounds, strict=True)
    return {"type": kind, **{name: limit for name, limit in limits if limit is not None}} if kind else {}
