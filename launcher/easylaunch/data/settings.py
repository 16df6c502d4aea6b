"""The settings of the built-in kinds of data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from easylaunch.config.fields import Bounds, Convert, Execution, OneOf, Role, Settings
from easylaunch.config.units import Count, PathText, absolute, could_be_hub_id
from easylaunch.data.locations import is_hub_dataset

if TYPE_CHECKING:
    from easylaunch.context import Context
    from easylaunch.data.rows import Data

BYTES_SIZE = 264
"""256 bytes and the special ids, rounded up to divide over 8 devices."""


class _DatasetType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return any(base.__module__.startswith("datasets.") for base in type(value).__mro__)


class Dataset(metaclass=_DatasetType):
    """Any data set of the `datasets` library, recognized without importing that."""


def _location(text: str) -> str:
    return text if is_hub_dataset(text) else absolute(text)


def _tokenizer(text: str) -> str:
    return text if text == "bytes" or (could_be_hub_id(text) and not text.endswith(".json")) else absolute(text)


Location = Annotated[str, Convert("path", _location)]
Locations = Location | tuple[Location, ...] | Dataset | None
TokenizerName = Annotated[str, Convert("name or folder", _tokenizer), Role.LOCATION]
Fraction = Annotated[float, Bounds(at_least=0, below=1)]
_HELD_OUT = OneOf("held out")


@dataclass(frozen=True, kw_only=True)
class Text(Settings):
    """Documents of text, or of token ids."""

    path: Annotated[Locations, Role.LOCATION] = None
    """Files, globs, folders, URLs or a hub id; in Python, also a `datasets` object."""
    subset: str | None = None
    """The configuration of a hub data set."""
    split: str = "train"
    """The split of a hub data set."""
    revision: str | None = None
    """The branch or commit of a hub data set."""
    columns: str | tuple[str, ...] | dict[str, str] | None = None
    """The column to read; several are joined by blank lines. By default input_ids if a row has it, else text."""
    eval_path: Execution[Annotated[Locations, _HELD_OUT]] = None
    """Evaluation data, in any form that path takes."""
    eval_split: Execution[Annotated[str | None, _HELD_OUT]] = None
    """The split of the hub data set to evaluate on."""
    eval_fraction: Annotated[Fraction | None, _HELD_OUT] = None
    """Hold out this last share of the rows for evaluation; of plain text, of the tokens."""
    tokenizer: TokenizerName = "bytes"
    """bytes, a hub id or a folder."""
    seq_len: Count = 512
    """Tokens in a row. Longer documents are split."""
    packing: bool = True
    """Fill each row with several documents, none of which sees another."""
    cache_dir: Execution[PathText | None] = None
    """Where tokens are cached. By default under $EASYLAUNCH_CACHE, or else ~/.cache/easylaunch."""

    @property
    def evaluates(self) -> bool:
        return self.eval_path is not None or bool(self.eval_split or self.eval_fraction)

    @property
    def column_names(self) -> tuple[str, ...]:
        named = self.columns or ()
        return (named,) if isinstance(named, str) else tuple(named.values() if isinstance(named, dict) else named)

    def problems(self) -> Iterator[str]:
        if isinstance(self.columns, dict) and list(self.columns) not in ([], ["text"], ["input_ids"]):
            yield f'columns has {", ".join(self.columns)}. Give one name, as in {{ text = "body" }}.'
        if self.eval_split == self.split:
            yield f"eval_split {self.split!r} is also the training split. Use another, or eval_fraction."

    def check(self, training: bool) -> None:
        """Finds missing files before anything slow starts."""
        from easylaunch.data.text import check_paths

        check_paths(self, training)

    def identify(self, context: "Context") -> dict[str, str]:
        """Hashes of the training data's content, by key. A run goes on only with the same ones."""
        from easylaunch.data.text import identify

        return identify(self, context)

    def create(self, context: "Context") -> "Data":
        from easylaunch.data.text import text_data

        return text_data(self, context)


@dataclass(frozen=True, kw_only=True)
class Synthetic(Settings):
    """Random token ids, for benchmarks."""

    seq_len: Count = 512
    """Tokens in a row."""
    rows: Count = 65536
    """Rows in an epoch."""
    eval_fraction: Fraction | None = None
    """Hold out this last share of the rows for evaluation."""
    tokenizer: TokenizerName = "bytes"
    """Only gives the vocabulary's size, if model.vocab_size does not."""

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_fraction)

    def create(self, context: "Context") -> "Data":
        from easylaunch.data.rows import Data, RandomRows, held_out

        cut = self.rows - held_out(self.rows, self.eval_fraction, "rows")
        train, held = (
            RandomRows(rows, self.seq_len, context.vocab_size, context.seed)
            for rows in (range(cut), range(cut, self.rows))
        )
        return Data(train, held if len(held) else None)
