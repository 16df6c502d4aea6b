"""Suggests the key that was meant by an unknown one, among the keys of the types that the config has chosen."""

import difflib
import functools
from collections.abc import Iterator, Mapping

from easylaunch.config.fields import Kinds, fields_of, marker, named_sections, section_class
from easylaunch.config.layers import Key
from easylaunch.config.synonyms import SYNONYMS, synonym_of
from easylaunch.config.tree import dotted

_LIKE_OURS, _LIKE_THEIRS = 0.72, 0.85
"""The minimum similarity to one of our keys, and to another trainer's key, that counts as a misspelling."""
_SAME_SECTION = 0.15


class Hints:
    """Advises on unknown keys. `chosen` maps each section named in a layer to its class, or None for a bad `type`."""

    def __init__(self, root: type, chosen: Mapping[Key, type | None]) -> None:
        self.chosen = chosen
        self.keys: list[Key] = []
        self.owners: dict[Key, tuple[Key, list[str]]] = {}
        """For each key of a built-in type, chosen or not: the section with that `type`, and the types that have it."""
        self._add_keys(root, ())

    def _add_keys(self, cls: type, key: Key) -> None:
        for name, field in fields_of(cls).items():
            self.keys.append(inner := (*key, name))
            member = named_sections(field.hint)
            for section in [one for one in self.chosen if one[:-1] == inner] if member else [inner]:
                if kinds := marker(member or field.hint, Kinds):
                    self._add_typed(section, kinds)
                elif plain := section_class(member or field.hint):
                    self._add_keys(plain, section)

    def _add_typed(self, section: Key, kinds: Kinds) -> None:
        self.keys.append((*section, "type"))
        if chosen := self.chosen.get(section, next(iter(kinds.built_in.values()), None)):
            self._add_keys(chosen, section)
        for kind, cls in kinds.built_in.items():
            for key in _all_keys(cls, section):
                self.owners.setdefault(key, (section, []))[1].append(kind)

    def for_unknown(self, key: Key, below: Key = ()) -> str:
        """Advice for the unknown `key`. If its value is a table, `below` is a key inside that table."""
        section = key[:-1]
        if key in self.owners:
            return self._other_type(key)
        if advice := self.for_synonym(key):
            return advice
        written = key[-1].lower().replace("-", "_")

        def score(candidate: Key) -> float:
            return _likeness(written, candidate[-1]) + (_SAME_SECTION if candidate[:-1] == section else 0)

        best = max((one for one in [*self.keys, ("extends",), *self.owners] if one != key), key=score)
        for theirs in difflib.get_close_matches(written, SYNONYMS, 1, _LIKE_THEIRS):
            is_closer = _likeness(written, theirs) > score(best)
            if is_closer and (advice := self.for_synonym((*section, theirs), "Did you mean {}?")):
                return advice
        if score(best) >= _LIKE_OURS:
            is_there = best in self.keys or best == ("extends",)
            return f"Did you mean {dotted(best)}?" if is_there else self._other_type(best)
        if below:
            return self.for_unknown((*key, *below))
        if siblings := [one[-1] for one in self.keys if one[:-1] == section]:
            return f"{dotted(section) or 'The top level'} has: {', '.join(siblings)}."
        return "`easylaunch train --help` lists the keys."

    def for_synonym(self, key: Key, sentence: str = "Use {}.") -> str | None:
        """Advice for a `key` that ends in another trainer's name for a setting. None for any other key."""
        if (synonym := synonym_of(key[-1])) is None:
            return None
        if synonym.key is None:
            return f"There is no such setting. {synonym.note}"
        ours = tuple(synonym.key.split("."))
        # In a mix, some data keys are under data.sources.NAME, so match on the key's first and last parts.
        places = [one for one in self.keys if (one[0], one[-1]) == (ours[0], ours[-1])]
        if places:
            nearest = max(places, key=lambda one: (one[:-1] == key[:-1], one == ours))
            return f"{sentence.format(dotted(nearest))} {synonym.note}".rstrip()
        return self._other_type(ours) if ours in self.owners else None

    def _other_type(self, key: Key) -> str:
        section, kinds = self.owners[key]
        return f"It belongs to {dotted(section)}.type {', '.join(kinds)}."


def _all_keys(cls: type, key: Key) -> Iterator[Key]:
    for name, field in fields_of(cls).items():
        yield (*key, name)
        if section := section_class(field.hint):
            yield from _all_keys(section, (*key, name))


@functools.lru_cache(maxsize=1024)
def _likeness(written: str, name: str) -> float:
    return difflib.SequenceMatcher(None, written, name).ratio()
