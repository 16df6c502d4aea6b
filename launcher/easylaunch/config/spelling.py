"""Finds the key that the writer of an unknown one meant."""

import difflib
from collections.abc import Iterator

from easylaunch.config.fields import Kinds, fields_of, marker, named_sections, section_class
from easylaunch.config.layers import Key
from easylaunch.config.synonyms import SYNONYMS


def _keys(cls: type, key: Key = (), kind: str | None = None) -> Iterator[tuple[Key, str | None]]:
    """Every built-in key, with the `type` that it needs."""
    for name, field in fields_of(cls).items():
        yield (*key, name), kind
        if kinds := marker(field.hint, Kinds):
            yield (*key, name, "type"), None
            for option, member in kinds.built_in.items():
                yield from _keys(member, (*key, name), option)
        elif (section := section_class(field.hint)) and not named_sections(field.hint):
            yield from _keys(section, (*key, name), kind)


def _likeness(written: str, name: str) -> float:
    spellings = [name, *(other for other, ours in SYNONYMS.items() if ours == name)]
    return max(difflib.SequenceMatcher(None, written.lower().replace("-", "_"), one).ratio() for one in spellings)


def suggestion(root: type, key: Key, siblings: list[str], below: Key) -> str:
    """Advice for `key`, whose section has the keys `siblings`. `below` is a key inside it, if it is a table."""
    section, written = key[:-1], key[-1]
    everywhere = list(_keys(root))
    if kinds := [kind for known, kind in everywhere if known == key and kind]:
        return f"It belongs to {'.'.join(section)}.type {', '.join(kinds)}."
    candidates = [*((*section, name) for name in siblings), *(known for known, _ in everywhere), ("extends",)]

    def score(candidate: Key) -> float:
        return _likeness(written, candidate[-1]) + (0.15 if candidate[:-1] == section else 0)

    best = max((candidate for candidate in candidates if candidate != key), key=score)
    if score(best) < 0.72 and below:
        return suggestion(root, (*key, *below), [], ())
    if score(best) < 0.72 and siblings:
        return f"{'.'.join(section) or 'The top level'} has: {', '.join(siblings)}."
    return f"Did you mean {'.'.join(best)}?" if score(best) >= 0.72 else "`easylaunch train --help` lists the keys."
