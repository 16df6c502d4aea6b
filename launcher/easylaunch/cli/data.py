"""easylaunch data prepare, preview and tokenizer"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from tyro.conf import Positional

from easylaunch.cli.arguments import Layers
from easylaunch.config.code import importable
from easylaunch.config.fields import Bounds
from easylaunch.config.units import Count
from easylaunch.context import Context
from easylaunch.data.mixture.settings import Mix
from easylaunch.data.settings import Examples, Files, ImagePairs, Text
from easylaunch.errors import ConfigError, naming
from easylaunch.reporting.log import Log


@contextlib.contextmanager
def _context(layers: Layers, trust_code: bool) -> Iterator[Context]:
    resolved = layers.resolve_trusted(trust_code)
    config = resolved.config
    with Log(config.log.progress, config.debug) as log, importable(resolved):
        for notice in resolved.notices:
            log.info(notice)
        only_eval = isinstance(config.data, Files) and config.data.path is None and config.data.eval_path is not None
        yield Context(config, log, training=not only_eval)


def _text(data: Any) -> Text:
    if not isinstance(data, Text):
        raise ConfigError("This command works on files of text. Set data.type to text, and data.path.")
    return data


@dataclass
class Prepare:
    """Build the token cache, and print documents, tokens, lengths and packing efficiency."""

    layers: Layers
    trust_code: bool = False
    """Allow the Python code stored with a run to execute, even if you have not run it before."""

    def __call__(self) -> None:
        with _context(self.layers, self.trust_code) as context:
            from easylaunch.data.mixture.dataset import sized

            data = context.config.data
            sources = sized(data, data.members(), context) if isinstance(data, Mix) else {"": data}
            for source, settings in sources.items():
                with naming(f"data.sources.{source}") if source else contextlib.nullcontext():
                    tables = _described(settings, context)
                for name, table in tables.items():
                    print(f"{source} {name}".strip())
                    for label, value in table.items():
                        print(f"  {label:<20}{value}")


def _described(settings: Any, context: Context) -> dict[str, dict[str, str]]:
    from easylaunch.data.chat import dataset as chats
    from easylaunch.data.statistics import describe, describe_examples
    from easylaunch.data.text import dataset as texts

    streams = getattr(settings, "streaming", False)
    if streams or isinstance(settings, ImagePairs):
        notes = {name: f"{value:,}" for name, value in settings.create(context).notes.items()}
        return {"stream" if streams else "images": notes}
    if isinstance(settings, Examples):
        return {name: describe_examples(part) for name, part in chats.splits(settings, context).items()}
    found = texts.splits(_text(settings), context)
    return {name: describe(part, settings.seq_len, settings.packing) for name, part in found.items()}


@dataclass
class Preview:
    """Show the first rows as the model sees them, with the trained tokens marked."""

    layers: Layers
    rows: Count = 3
    """How many rows to show."""
    held_out: bool = False
    """Show the evaluation rows instead."""
    trust_code: bool = False
    """Allow the Python code stored with a run to execute, even if you have not run it before."""

    def __call__(self) -> None:
        with _context(self.layers, self.trust_code) as context:
            from easylaunch.data.preview import preview
            from easylaunch.data.rows import as_data

            data = as_data(context.config.data.create(context))
            held_out = self.held_out or data.train is None
            if held_out and data.eval is None:
                raise ConfigError("Nothing is held out. Set data.eval_path or data.eval_fraction.")
            with contextlib.closing(data):
                sources = data.eval_sources if held_out else {"": data.train}
                seed = None if held_out else context.seed
                for name, rows in sources.items():
                    shown = preview(rows, self.rows, seed, context.tokenizer, sys.stdout.isatty())
                    print(f"{name}\n{shown}".strip())


@dataclass
class TrainTokenizer:
    """Train a byte-level BPE tokenizer on data.path, into a folder that data.tokenizer and transformers load."""

    out: Positional[str]
    """The folder to make."""
    layers: Layers
    vocab_size: Annotated[int, Bounds(at_least=259)] = 8192
    """The vocabulary size, including the 256 bytes and three special tokens."""
    trust_code: bool = False
    """Allow the Python code stored with a run to execute, even if you have not run it before."""

    def __call__(self) -> None:
        with _context(self.layers, self.trust_code) as context:
            from easylaunch.data.text.bpe import train_tokenizer
            from easylaunch.data.text.dataset import training_texts

            size = train_tokenizer(training_texts(_text(context.config.data), context), self.vocab_size, self.out)
            if size < self.vocab_size:
                context.log.warning(f"The text has pairs for only {size} of the {self.vocab_size} ids.")
            context.log.info(f"The tokenizer has {size} ids. Use it with --data.tokenizer and this folder:")
        print(self.out)
