"""How a dataclass declares its settings: roles, limits and kinds, all as `Annotated` markers."""

import dataclasses
import difflib
import enum
import functools
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar

from easylaunch.config.synonyms import SYNONYMS
from easylaunch.errors import ConfigError

T = TypeVar("T")


class Role(enum.Enum):
    """What a change to a setting means for a run. A field without a role has its section's."""

    FIXED = "fixed"
    """Defines the result, and never changes within a run."""
    TUNABLE = "tunable"
    """Defines the result, but `resume` may change it."""
    LOCATION = "location"
    """Says where the data is. Within a run, only the content counts."""
    EXECUTION = "execution"
    """Only affects how the run is computed or monitored."""


Fixed = Annotated[T, Role.FIXED]
Tunable = Annotated[T, Role.TUNABLE]
Execution = Annotated[T, Role.EXECUTION]
Verbatim = Annotated[str, "verbatim"]
"""Text in which "none" is a word like any other."""


@dataclass(frozen=True)
class Bounds:
    """The limits of a number."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None


@dataclass(frozen=True)
class Convert:
    """Checks and normalizes a value; `parse` raises ValueError. `show` gives the form that files hold."""

    name: str
    parse: Callable[[Any], Any]
    show: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class OneOf:
    """Marks settings that exclude each other: setting one clears the others in lower layers."""

    group: str


@dataclass(frozen=True, eq=False)
class Kinds:
    """Marks a section whose `type` picks its dataclass: one of `built_in`, or the user's own.

    The first built-in type is the default. With none, the section is optional.
    """

    built_in: Mapping[str, type]
    required: tuple[str, ...] = ("create",)
    type_role: Role | None = None

    @property
    def described(self) -> str:
        return ", or ".join(filter(None, [", ".join(self.built_in), "your own as file.py:Class"]))


class UnknownKey(ConfigError, TypeError):
    """Also a TypeError, which is what Python raises for an unknown keyword argument."""


def _keyword_hint(written: str, names: list[str]) -> str:
    hints = {name: f"Did you mean {name}?" for name in names}
    for theirs, synonym in SYNONYMS.items():
        if synonym.key and (ours := synonym.key.rpartition(".")[2]) in names:
            hints.setdefault(theirs, f"Did you mean {ours}? {synonym.note}".rstrip())
    near = difflib.get_close_matches(written, hints, 1)
    return hints[near[0]] if near else f"It has: {', '.join(names)}."


class Settings:
    """Base of the built-in dataclasses. It records its arguments, so a value counts as set even at its default."""

    _given: frozenset[str]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        names = list(getattr(cls, "__dataclass_fields__", ()))
        if unknown := [name for name in keywords if name not in names]:
            raise UnknownKey(f"{cls.__name__} has no key {unknown[0]}. {_keyword_hint(unknown[0], names)}")
        self = super().__new__(cls)
        positional = [field.name for field in _fields(cls) if not field.kw_only][: len(args)]
        object.__setattr__(self, "_given", frozenset([*positional, *keywords]))
        return self

    def derived(self) -> dict[str, Any]:
        """Defaults that depend on other settings, by dotted key. They fill the keys that are None after the merge."""
        return {}

    def problems(self) -> Iterator[str]:
        """Yields a message for each conflict between settings, starting with the key relative to this section."""
        yield from ()


@dataclass(frozen=True)
class Field:
    name: str
    hint: Any
    default: Any
    """`dataclasses.MISSING` if there is none."""


def _fields(cls: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.init] if dataclasses.is_dataclass(cls) else []


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


@functools.cache
def _hint(cls: type, name: str) -> Any:
    owner = next(base for base in cls.__mro__ if name in getattr(base, "__annotations__", {}))
    holder = types.SimpleNamespace(__annotations__={name: owner.__annotations__[name]})
    try:
        names = vars(sys.modules[owner.__module__]) if owner.__module__ in sys.modules else {}
        return typing.get_type_hints(holder, names, include_extras=True)[name]
    except NameError:  # A type that is imported only for type checkers.
        return Any


def fields_of(cls: type) -> dict[str, Field]:
    return {field.name: Field(field.name, _hint(cls, field.name), _default(field)) for field in _fields(cls)}


def unwrap(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """A hint's type, and its markers."""
    return (hint.__origin__, hint.__metadata__) if typing.get_origin(hint) is Annotated else (hint, ())


def marker(hint: Any, kind: type[T]) -> T | None:
    return next((found for found in reversed(unwrap(hint)[1]) if isinstance(found, kind)), None)


def alternatives(hint: Any) -> tuple[Any, ...]:
    base = unwrap(hint)[0]
    return typing.get_args(base) if typing.get_origin(base) in (typing.Union, types.UnionType) else (base,)


def section_class(hint: Any) -> type | None:
    """The dataclass of a plain section, optional or not."""
    return next((one for one in alternatives(hint) if isinstance(one, type) and dataclasses.is_dataclass(one)), None)


def named_sections(hint: Any) -> Any | None:
    """If `hint` is a table of named sections, such as the hooks, the hint of its members. Otherwise None."""
    base = unwrap(hint)[0]
    arguments = typing.get_args(base)
    if typing.get_origin(base) is not dict:
        return None
    member = arguments[1]
    has_kinds = marker(member, Kinds) is not None
    return member if has_kinds or (isinstance(member, type) and issubclass(member, Settings)) else None


def is_component(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def given(component: Any) -> list[str]:
    """The fields that count as set: those passed to a `Settings`, or in other dataclasses those off their defaults."""
    if isinstance(component, Settings):
        return [field.name for field in _fields(type(component)) if field.name in component._given]
    return [field.name for field in _fields(type(component)) if _differs(getattr(component, field.name), field)]


def _differs(value: Any, field: dataclasses.Field[Any]) -> bool:
    # An array compares element by element, and never gives a plain True.
    default = _default(field)
    return value is not default and (value == default) is not True


def replace(component: T, /, **changes: Any) -> T:
    """Like `dataclasses.replace`, but what was left at its default still counts as not set."""
    kept = {name: getattr(component, name) for name in given(component)}
    for name, value in changes.items():
        declared = fields_of(type(component))
        if value is not None and name in declared:
            kept = {key: old for key, old in kept.items() if key not in rivals(declared, name)}
    return type(component)(**{**kept, **changes})


def rivals(declared: Mapping[str, Field], name: str) -> list[str]:
    """The settings that `name` excludes."""
    group = marker(declared[name].hint, OneOf)
    return [key for key, field in declared.items() if key != name and group and marker(field.hint, OneOf) == group]
