"""Builds the rows of a mix from its settings."""

from typing import Any

import numpy as np

from easylaunch.config.tree import with_value
from easylaunch.context import Context
from easylaunch.data.batches import evaluation_batches
from easylaunch.data.chat import dataset, examples
from easylaunch.data.chat.lengths import length_for, run_length
from easylaunch.data.files.recognition import first_row, kind_of_row
from easylaunch.data.iterable import blank
from easylaunch.data.mixture.rows import Mixture
from easylaunch.data.mixture.settings import SOURCES, Mix, TextSource
from easylaunch.data.rows import BySource, Data, as_data
from easylaunch.data.settings import Examples
from easylaunch.data.streaming.streams import Stream
from easylaunch.errors import ConfigError, naming

_SAMPLED_ROWS, _SAMPLED_IMAGE_ROWS = 4096, 256


def _wanted(settings: Mix, training: bool) -> dict[str, Any]:
    members = settings.members() if training or settings.eval_path is None else {}
    return {name: one for name, one in members.items() if training or getattr(one, "evaluates", True)}


def _evaluated(settings: Mix) -> Any:
    """Settings that read data.eval_path as the first source of its kind would."""
    members = list(settings.members().values())
    path = settings.eval_path
    first = None
    if isinstance(path, str):
        first = path
    elif isinstance(path, tuple) and path:
        first = path[0]
    kind = SOURCES.built_in[kind_of_row(first and first_row(first, {}, split=None), {}) or "text"]
    like = next((one for one in members if isinstance(one, kind)), members[0])
    return settings.member(like, path=None, eval_path=path, eval_fraction=None, streaming=settings.streaming)


def check(settings: Mix, training: bool) -> None:
    if not training and not settings.evaluates:
        raise ConfigError("There is nothing to evaluate. Set data.eval_path.")
    for name, source in _wanted(settings, training).items():
        if hasattr(source, "check"):  # A user's own source need not have it.
            with naming(f"data.sources.{name}"):
                source.check(training=training)
    if settings.eval_path is not None:
        _evaluated(settings).check(training=False)


def _choose_template(settings: Mix, context: Context) -> None:
    """Chooses one chat template for all the sources."""
    chats = {name: one for name, one in _wanted(settings, context.training).items() if isinstance(one, Examples)}

    def has_turns() -> bool:
        for name, source in chats.items():
            with naming(f"data.sources.{name}"):
                if examples.has_turns(source, context):
                    return True
        return False

    if chats:
        examples.choose_template(next(iter(chats.values())), context, has_turns)


def fitted_length(settings: Mix, context: Context) -> int:
    """Resolves seq_len auto: long enough for every chat or preference source that is trained on."""

    def measure() -> int:
        lengths = [length_for(0, context.config.model)]
        for name, source in settings.members().items():
            if context.training and isinstance(source, Examples):
                with naming(f"data.sources.{name}"):
                    lengths.append(dataset.measured_length(source, context))
        return max(lengths)

    _choose_template(settings, context)
    return run_length(context, measure)


def sized(settings: Mix, sources: dict[str, Any], context: Context) -> dict[str, Any]:
    """With seq_len auto, gives text sources the length that the mix's chats need.

    Chat sources keep auto, so that their evaluation rows fit too.
    """
    if settings.seq_len != "auto":
        return sources
    length = fitted_length(settings, context)
    texts = {name: one for name, one in sources.items() if isinstance(one, TextSource)}
    return sources | {name: with_value(source, ("seq_len",), length) for name, source in texts.items()}


def identify(settings: Mix, context: Context) -> dict[str, str]:
    found: dict[str, str] = {}
    _choose_template(settings, context)
    for name, source in settings.members().items():
        # Giving a source its own evaluation data would move its held-out rows back into training.
        found[f"data.sources.{name}.eval_fraction"] = str(getattr(source, "eval_fraction", None))
        with naming(f"data.sources.{name}"):
            own = source.identify(context) if hasattr(source, "identify") else {}
        found |= {key.replace("data.path", f"data.sources.{name}"): digest for key, digest in own.items()}
    return found


def mixed_data(settings: Mix, context: Context) -> Data:
    made = {}
    notes: dict[str, Any] = {}
    _choose_template(settings, context)
    weights = settings.weights_by_step()[0]
    for name, source in sized(settings, _wanted(settings, context.training), context).items():
        with naming(f"data.sources.{name}"):
            made[name] = data = as_data(source.create(context), context.vocab_size)
        size = (
            f"{data.notes['files streamed']:,} files" if "cursors" in data.notes else f"{len(data.train or ()):,} rows"
        )
        notes[name] = f"{weights[name] / sum(weights.values()):.1%} from {size}"
    held: Any = BySource({name: data.eval for name, data in made.items() if data.eval is not None})
    if settings.eval_path is not None:
        [source] = sized(settings, {"": _evaluated(settings)}, context).values()
        held = source.create(context.for_evaluation()).eval
    if not context.training:
        return Data(None, held or None, notes)
    sources = {name: data.train for name, data in made.items()}
    by_step = _row_weights(settings, sources)
    return Data(Mixture(sources, by_step.pop(0), context.seed, by_step), held or None, notes)


def _row_weights(settings: Mix, sources: dict[str, Any]) -> dict[int, dict[str, float]]:
    """The weights as shares of the rows, by the step from which they apply."""
    by_step = settings.weights_by_step()
    if settings.weight_unit == "rows":
        return by_step
    sizes = {}
    for name, rows in sources.items():
        with naming(f"data.sources.{name}"):
            sizes[name] = _trained_tokens_per_row(rows)
    return {step: {name: weights[name] / sizes[name] for name in weights} for step, weights in by_step.items()}


def _trained_tokens_per_row(source: Any) -> float:
    """The mean over a fixed sample of the rows."""
    count = _SAMPLED_IMAGE_ROWS if "pixels" in blank(source) else _SAMPLED_ROWS
    rows = source.sample(count) if isinstance(source, Stream) else source
    tokens = seen = 0
    for batch in evaluation_batches(rows, 64, count // 64):
        if "mask" not in batch:
            raise ConfigError("its rows have no tokens to count. Set data.weight_unit to rows.")
        tokens += int(np.count_nonzero(batch["mask"]))
        seen += int(np.count_nonzero(batch["valid"]))
    return max(tokens, 1) / seen
