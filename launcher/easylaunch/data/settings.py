"""The settings of the built-in kinds of data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from easylaunch.config.fields import Bounds, Convert, Execution, OneOf, Role, Settings
from easylaunch.config.functions import FUNCTION
from easylaunch.config.units import Count, Natural, PathText, absolute, could_be_hub_id
from easylaunch.data.chat.conversations import (
    CHAT_COLUMNS,
    LABELLED_COLUMNS,
    PAIR_COLUMNS,
    PROMPT_COLUMNS,
    UNPAIRED_COLUMNS,
)
from easylaunch.data.fields import OTHER_ANSWERS
from easylaunch.data.files.locations import is_hub_dataset
from easylaunch.data.files.tables import EVERY_COLUMN
from easylaunch.runs.record import RunRecord

if TYPE_CHECKING:
    from easylaunch.context import Context
    from easylaunch.data.rows import Data

BYTES_SIZE = 264
"""256 bytes and the special ids, rounded up to divide over 8 devices."""
SEQ_LEN = 512


def trained_length(config: dict[str, Any], record: RunRecord) -> int | None:
    """A stored run's data.seq_len as a number, from its config.toml and its run.json."""
    length = config["data"].get("seq_len")
    return int(record.choices.get("seq_len", SEQ_LEN)) if length == "auto" else length


class _DatasetType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return any(base.__module__.startswith("datasets.") for base in type(value).__mro__)


class Dataset(metaclass=_DatasetType):
    """Matches any dataset of the `datasets` library in `isinstance`, without importing that library."""


def _location(text: str) -> str:
    return text if is_hub_dataset(text) else absolute(text)


def _tokenizer(text: str) -> str:
    return text if text == "bytes" or (could_be_hub_id(text) and not text.endswith(".json")) else absolute(text)


def _template(text: str) -> str:
    is_name = text in ("chatml", "plain", "raw") or "{{" in text or "{%" in text
    return text if is_name or ("/" in text and could_be_hub_id(text) and not text.endswith("jinja")) else absolute(text)


Location = Annotated[str, Convert("path", _location)]
Locations = Location | tuple[Location, ...] | Dataset | None
TokenizerName = Annotated[str, Convert("name or folder", _tokenizer), Role.LOCATION]
Fraction = Annotated[float, Bounds(at_least=0, below=1)]
SpecialTokens = Literal["parse", "text"] | None
HELD_OUT = OneOf("held out")
Template = Annotated[Annotated[str, Convert("template", _template)] | None, Role.LOCATION]


@dataclass(frozen=True, kw_only=True)
class Files(Settings):
    """The keys that all data from files shares."""

    path: Annotated[Locations, Role.LOCATION] = None
    """Files, globs, folders, URLs or a hub id; in Python, also a `datasets` object."""
    subset: str | None = None
    """The configuration of a hub data set."""
    split: str = "train"
    """The split of a hub data set or a folder."""
    revision: str | None = None
    """The branch or commit of a hub data set."""
    eval_path: Execution[Annotated[Locations, HELD_OUT]] = None
    """Evaluation data, in any form that path takes."""
    eval_split: Execution[Annotated[str | None, HELD_OUT]] = None
    """The split of the hub data set or the folder to evaluate on."""
    eval_fraction: Annotated[Fraction | None, HELD_OUT] = None
    """Hold out this fraction of the rows, from the end, for evaluation. For plain text, of the tokens."""
    transform: Annotated[str | Callable[[Any], Any] | None, FUNCTION] = None
    """file.py:function. It takes each row as a dict, and returns the row to use, or None to drop it."""
    max_rows: Count | None = None
    """Use only the first so many rows of path, of those that transform keeps."""
    tokenizer: TokenizerName = "bytes"
    """bytes, a hub id or a folder. By default, that of model.pretrained."""
    seq_len: Count = SEQ_LEN
    """The most tokens that the model sees at once. Longer text is split."""
    special_tokens: SpecialTokens = None
    """Special tokens spelled out in text: parse reads them as tokens, text as text. If unset, they must be rare."""
    ignore_fields: tuple[str, ...] = ()
    """Fields of rows and messages to read as if they were absent."""
    packing: bool = True
    """Fill each row with several documents, which do not attend to each other."""
    cache_dir: Execution[PathText | None] = None
    """Where tokens are cached. By default under $EASYLAUNCH_CACHE, or else ~/.cache/easylaunch."""
    streaming: bool = False
    """Read and tokenize while training, with no cache. It needs train.steps or train.tokens."""
    shuffle_buffer: Count = 50_000
    """For a stream: the number of documents in the shuffle buffer, summed over all its readers."""
    cursors: Count | None = None
    """For a stream: parallel readers, each filling part of a batch. By default up to 32, with 4 or more files each."""
    skip_faulty_rows: Execution[bool] = False
    """For a stream: skip an unusable row with a warning, instead of ending the run."""

    @property
    def evaluates(self) -> bool:
        return self.eval_path is not None or bool(self.eval_split or self.eval_fraction)

    def problems(self) -> Iterator[str]:
        if self.eval_split == self.split:
            yield f"eval_split {self.split!r} is also the training split. Use another, or eval_fraction."
        yield from self.stream_problems()

    def stream_problems(self) -> Iterator[str]:
        if self.streaming:
            if self.max_rows and (self.cursors or 1) > 1:
                yield "max_rows gives a stream one reader. Remove cursors."
            return
        for key in ("shuffle_buffer", "cursors", "skip_faulty_rows"):
            if getattr(self, key) != getattr(Files, key):
                yield f"{key} is for a stream. Switch streaming on."

    def check(self, training: bool) -> None:
        """Finds missing files before anything slow starts."""
        from easylaunch.data.files.paths import check_paths

        check_paths(self, training)

    def identify(self, context: "Context") -> dict[str, str]:
        """Hashes of the training data's content, by key. A run resumes only if they are unchanged."""
        from easylaunch.data.files.paths import identify

        return identify(self, context)


@dataclass(frozen=True, kw_only=True)
class Text(Files):
    """Documents of text, or of token ids."""

    columns: str | tuple[str, ...] | dict[str, str] | None = None
    """The column to read; several are joined by blank lines. By default input_ids if a row has it, else text."""
    ids_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    """The dtype of a file of ids that has no header. By default uint16, unless that is in doubt."""
    eos_id: Annotated[Natural | Literal["auto"] | None, OneOf("separator")] = "auto"
    """The id that ends each document in a file of ids. auto: the tokenizer's. none: a file is one document."""
    bos_id: Annotated[Natural | None, OneOf("separator")] = None
    """The id that begins each document, in place of eos_id."""

    @property
    def column_names(self) -> tuple[str, ...]:
        named = self.columns or ()
        return (named,) if isinstance(named, str) else tuple(named.values() if isinstance(named, dict) else named)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if isinstance(self.columns, dict) and list(self.columns) not in ([], ["text"], ["input_ids"]):
            yield f'columns has {", ".join(self.columns)}. Give one name, as in {{ text = "body" }}.'

    def create(self, context: "Context") -> "Data":
        from easylaunch.data.text.dataset import text_data

        return text_data(self, context)


@dataclass(frozen=True, kw_only=True)
class Columns(Files):
    """Data whose rows have several parts."""

    known_columns: ClassVar[dict[str, tuple[str, ...]]]
    in_order: ClassVar[dict[int, tuple[str, ...]]]
    """The parts that a plain list in `columns` names, by the length of the list."""

    columns: dict[str, str] | tuple[str, ...] | None = None
    """Your names for the parts of a row, as in prompt=question. The usual ones are recognized."""

    def named_columns(self) -> dict[str, str]:
        if isinstance(self.columns, tuple):
            return dict(zip(self.in_order.get(len(self.columns), ()), self.columns, strict=False))
        usual = {name: part for part, names in self.known_columns.items() for name in names}
        return {usual.get(part, part): name for part, name in (self.columns or {}).items()}

    def parts_of_row(self) -> dict[str, tuple[str, ...]]:
        """The column names to look for, by part. A column that `columns` assigns to one part is used for no other."""
        named = self.named_columns()
        taken = {name.casefold() for name in named.values()}
        parts = {part: tuple(one for one in names if one not in taken) for part, names in self.known_columns.items()}
        if "prompt" in named:
            parts["messages"] = ()
        return parts | {part: (name,) for part, name in named.items()}

    def wanted_columns(self) -> list[str]:
        return [name for names in self.parts_of_row().values() for name in names]

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        odd = "".join(f", not {part}" for part in sorted(self.named_columns().keys() - self.known_columns.keys()))
        if odd or (self.columns and not self.named_columns()):
            yield f"columns must give names to some of {', '.join(self.known_columns)}{odd}. Write PART=NAME."


@dataclass(frozen=True, kw_only=True)
class Examples(Columns):
    """The keys that all data of whole examples shares: conversations, pairs, prompts and labelled rows."""

    sparse: ClassVar = True
    """Many tokens of this data are masked out of the loss."""
    seq_len: Count | Literal["auto"] = SEQ_LEN  # type: ignore[assignment]
    """Longer examples are truncated. auto (default for built-in models) fits the longest, up to the model's context."""
    chat_template: Template = None
    """A Jinja file or text; a hub id or folder that has one; or chatml, plain or raw. By default, the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, as in enable_thinking=false. A row's own field of this name overrides them."""
    truncation: Literal["keep_start", "keep_end"] = "keep_start"
    """Which end to keep of an example longer than seq_len. An example with no trained token left is dropped."""
    max_prompt_length: Count | None = None
    """Keep only this many tokens from the end of the prompt (the tokens before the first trained one)."""
    max_completion_length: Count | None = None
    """Keep only this many tokens after the prompt."""

    @property
    def room_for_reply(self) -> int:
        """The positions of a row that an example must leave free."""
        return 0

    def identify(self, context: "Context") -> dict[str, str]:
        from easylaunch.data.chat.dataset import identify

        return identify(self, context)

    def create(self, context: "Context") -> "Data":
        from easylaunch.data.chat.dataset import example_data

        return example_data(self, context)


@dataclass(frozen=True, kw_only=True)
class Chat(Examples):
    """Conversations: OpenAI's messages, ShareGPT, Alpaca, or a prompt and a completion."""

    known_columns = CHAT_COLUMNS
    in_order: ClassVar = {1: ("messages",), 2: ("prompt", "completion")}

    train_on: Literal["assistant", "all"] = "assistant"
    """assistant trains the text and the end-of-turn token of each assistant turn; all trains every token."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.train_on == "all" and (self.max_prompt_length or self.max_completion_length):
            yield "train_on all leaves no prompt to limit. Remove max_prompt_length and max_completion_length."


@dataclass(frozen=True, kw_only=True)
class Preference(Examples):
    """Pairs of a chosen and a rejected answer to one prompt."""

    known_columns = PAIR_COLUMNS
    in_order: ClassVar = {2: ("chosen", "rejected"), 3: ("prompt", "chosen", "rejected")}

    packing: bool = False
    """Fill each row with several whole pairs. That is faster, and a batch then has more pairs than rows."""

    def wanted_columns(self) -> list[str]:
        return [*OTHER_ANSWERS["chosen"], *OTHER_ANSWERS["rejected"], *super().wanted_columns()]


@dataclass(frozen=True, kw_only=True)
class Unpaired(Examples):
    """Conversations, each with a label that says whether its last answer is good or bad."""

    known_columns = UNPAIRED_COLUMNS
    in_order: ClassVar = {2: ("messages", "label"), 3: ("prompt", "completion", "label")}

    packing: bool = False
    """Fill each row with several examples. That is faster, and a batch then has more examples than rows."""


@dataclass(frozen=True, kw_only=True)
class Labelled(Examples):
    """Texts or conversations, each with the name or the number of its class."""

    known_columns = LABELLED_COLUMNS
    in_order: ClassVar = {2: ("text", "label")}

    packing: bool = False
    """Fill each row with several examples. That is faster, and a batch then has more examples than rows."""
    max_prompt_length: None = field(init=False, default=None)
    max_completion_length: None = field(init=False, default=None)


@dataclass(frozen=True, kw_only=True)
class Prompts(Examples):
    """Prompts for the model to answer as it trains, as text or as messages. Reward functions get the other columns."""

    known_columns = PROMPT_COLUMNS
    in_order: ClassVar = {1: ("prompt",)}

    packing: bool = field(init=False, default=True)
    max_completion_length: Count = 512
    """The most tokens in a reply."""

    @property
    def room_for_reply(self) -> int:
        return self.max_completion_length - 1  # The last token is only a target.

    def wanted_columns(self) -> list[str]:
        return [EVERY_COLUMN, *super().wanted_columns()]


@dataclass(frozen=True, kw_only=True)
class ImagePairs(Columns):
    """Target images, each with a source image, a text, or both."""

    known_columns: ClassVar = {
        "source": ("source", "source_image", "input_image", "original_image"),
        "text": ("text", "instruction", "edit_prompt", "prompt", "caption"),
        "image": ("image", "target", "target_image", "edited_image", "output_image"),
    }
    in_order: ClassVar = {1: ("image",), 3: ("source", "text", "image")}

    seq_len: Count = 64
    """The most tokens of a text. Longer text is truncated."""
    packing: bool = field(init=False, default=False)

    def identify(self, context: "Context") -> dict[str, str]:
        from easylaunch.data.images.pairs import identify

        return identify(self, context)

    def create(self, context: "Context") -> "Data":
        from easylaunch.data.images.pairs import pair_data

        return pair_data(self, context)


@dataclass(frozen=True, kw_only=True)
class Synthetic(Settings):
    """Random token ids, for benchmarks."""

    seq_len: Count = 512
    """Tokens in a row."""
    rows: Count = 65536
    """Rows in an epoch."""
    eval_fraction: Fraction | None = None
    """Hold out this fraction of the rows, from the end, for evaluation."""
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
