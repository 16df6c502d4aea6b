"""The settings of a mix, and of its sources."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from easylaunch.config.fields import Convert, Execution, Kinds, Settings, fields_of
from easylaunch.config.tree import with_value
from easylaunch.config.units import Count, NonNegative, PathText
from easylaunch.data.settings import (
    HELD_OUT,
    SEQ_LEN,
    Chat,
    Examples,
    Files,
    Fraction,
    Labelled,
    Locations,
    Preference,
    Prompts,
    SpecialTokens,
    Synthetic,
    Template,
    Text,
    TokenizerName,
    Unpaired,
)
from easylaunch.errors import did_you_mean

if TYPE_CHECKING:
    from easylaunch.context import Context
    from easylaunch.data.rows import Data


@dataclass(frozen=True, kw_only=True)
class _Source:
    weight: NonNegative = 1.0
    """This source's share of the mix, relative to the sum of all the weights. With 0, it waits for a stage."""
    # The mix sets these.
    tokenizer: str = field(init=False, default="bytes")
    seq_len: int = field(init=False, default=0)
    cache_dir: str | None = field(init=False, default=None)
    chat_template: str | None = field(init=False, default=None)

    def stream_problems(self) -> Iterator[str]:
        """Yields nothing. The mix checks the stream settings, since it may switch streaming on."""
        yield from ()


@dataclass(frozen=True, kw_only=True)
class TextSource(_Source, Text):
    """Text, in a mix."""


@dataclass(frozen=True, kw_only=True)
class ChatSource(_Source, Chat):
    """Conversations, in a mix."""


@dataclass(frozen=True, kw_only=True)
class PreferenceSource(_Source, Preference):
    """Preference pairs, in a mix."""


@dataclass(frozen=True, kw_only=True)
class UnpairedSource(_Source, Unpaired):
    """Good and bad answers, in a mix."""


@dataclass(frozen=True, kw_only=True)
class LabelledSource(_Source, Labelled):
    """Labelled texts, in a mix."""


@dataclass(frozen=True, kw_only=True)
class PromptsSource(_Source, Prompts):
    """Prompts, in a mix."""


SOURCES = Kinds(
    {
        "text": TextSource,
        "chat": ChatSource,
        "preference": PreferenceSource,
        "unpaired": UnpairedSource,
        "labelled": LabelledSource,
        "prompts": PromptsSource,
    }
)
_UNMIXABLE = {
    Preference: "preference pairs",
    Unpaired: "good and bad answers",
    Labelled: "labelled texts",
    Prompts: "prompts",
}


def _stages(written: dict[Any, Any]) -> dict[int, dict[str, float]]:
    """Gives the stages in order. A flag writes a weight's key as STEP.NAME."""
    stages: dict[int, dict[str, float]] = {}
    for key, value in written.items():
        step, _, name = str(key).partition(".")
        if not step.isdecimal() or not int(step) or isinstance(value, dict) == bool(name):
            raise ValueError("must give weights by step. Write 1000 = { web = 1, code = 3 }, or as a flag 1000.code=3")
        stages.setdefault(int(step), {}).update({name: value} if name else value)
    return dict(sorted(stages.items()))


Stages = Annotated[dict[int | str, NonNegative | dict[str, NonNegative]], Convert("table", _stages)]


@dataclass(frozen=True, kw_only=True)
class Mix(Settings):
    """Rows from several named sources, each with its weight. Every source repeats as often as it has to."""

    sources: dict[str, Annotated[Any, SOURCES]] = field(default_factory=dict)
    """The sources, under names of your choice."""
    stages: Stages = field(default_factory=dict)
    """New weights for after so many steps, as in 1000.code=3. A source that a stage leaves out keeps its weight."""
    weight_unit: Literal["rows", "tokens"] = "rows"
    """Whether the weights are shares of the rows, or of the trained tokens."""
    eval_path: Execution[Annotated[Locations, HELD_OUT]] = None
    """Evaluation data, in place of the sources' own."""
    eval_fraction: Annotated[Fraction | None, HELD_OUT] = None
    """Hold out this share of each source that has no evaluation data of its own."""
    tokenizer: TokenizerName = "bytes"
    """bytes, a hub id or a folder. By default, that of model.pretrained."""
    chat_template: Template = None
    """The chat template for all the chat and preference sources."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template. A source's own override them."""
    special_tokens: SpecialTokens = None
    """parse or text, for the sources that do not set it."""
    ignore_fields: tuple[str, ...] = ()
    """Fields that every source ignores, beside its own."""
    seq_len: Count | Literal["auto"] = SEQ_LEN
    """The most tokens that the model sees at once. auto, the default with chats or pairs: enough for the longest."""
    cache_dir: Execution[PathText | None] = None
    """Where tokens are cached."""
    streaming: bool = False
    """Stream all the sources."""

    def member(self, source: Any, **changes: Any) -> Any:
        """`source` with the settings that it takes from the mix."""
        if not isinstance(source, _Source):
            return source
        values = {key: getattr(self, key) for key in ("tokenizer", "seq_len", "cache_dir", "chat_template")}
        values["streaming"] = self.streaming or getattr(source, "streaming", False)
        if isinstance(source, Files):
            values["special_tokens"] = source.special_tokens or self.special_tokens
            values["ignore_fields"] = (*self.ignore_fields, *source.ignore_fields)
        if isinstance(source, Examples):
            values["chat_template_kwargs"] = self.chat_template_kwargs | source.chat_template_kwargs
        if self.eval_path is not None:
            values |= {"eval_path": None, "eval_split": None}
        elif not getattr(source, "evaluates", True):
            values["eval_fraction"] = self.eval_fraction
        for key, value in (values | changes).items():
            source = with_value(source, (key,), value)
        return source

    def weights_by_step(self) -> dict[int, dict[str, float]]:
        """Every source's weight at the start, and from each stage on."""
        weights = {name: getattr(source, "weight", 1.0) for name, source in self.sources.items()}
        by_step = {0: weights}
        for step, changed in _stages(self.stages).items():
            weights = by_step[step] = weights | changed
        return by_step

    def members(self) -> dict[str, Any]:
        return {name: self.member(source) for name, source in sorted(self.sources.items())}

    @property
    def evaluates(self) -> bool:
        return self.eval_path is not None or any(getattr(one, "evaluates", True) for one in self.members().values())

    @property
    def sparse(self) -> bool:
        return all(getattr(source, "sparse", False) for source in self.sources.values())

    def problems(self) -> Iterator[str]:
        if not self.sources:
            yield "sources is empty. Add one, as in --data.sources.web.path FILE."
        by_step = self.weights_by_step()
        for step, weights in by_step.items():
            if self.sources and not any(weights.values()):
                yield f"sources all have the weight 0 after {step} steps. Raise one."
        for name in by_step[max(by_step)]:
            if name not in self.sources:
                yield f"stages names {name!r}, which is no source.{did_you_mean(name, self.sources)}"
        for name, source in self.members().items():
            if not re.fullmatch(r"[\w-]+", name):
                yield f"sources has the name {name!r}, which goes into metrics. Use letters, digits, - and _."
            if isinstance(source, Files | Mix | Synthetic) and "weight" not in fields_of(type(source)):
                yield f"sources.{name} is a {type(source).__name__}. Give a source, such as a TextSource or ChatSource."
            elif isinstance(source, Files):
                yield from (f"sources.{name}.{problem}" for problem in Files.stream_problems(source))
        if self.weight_unit == "tokens" and any(isinstance(source, Prompts) for source in self.sources.values()):
            yield "weight_unit tokens counts trained tokens, and prompts have none. Set it to rows."
        for kind, rows in _UNMIXABLE.items():
            if len({isinstance(source, kind) for source in self.sources.values() if isinstance(source, Files)}) > 1:
                yield f"sources mixes {rows} with other rows, which need another objective. Keep one kind."
                break

    def check(self, training: bool) -> None:
        from easylaunch.data.mixture.dataset import check

        check(self, training)

    def identify(self, context: "Context") -> dict[str, str]:
        from easylaunch.data.mixture.dataset import identify

        return identify(self, context)

    def create(self, context: "Context") -> "Data":
        from easylaunch.data.mixture.dataset import mixed_data

        return mixed_data(self, context)
