"""A model that runs beside the trained one, on the same mesh, and never changes: a teacher or a reward model."""

import functools
from typing import Any

from easylaunch.build.model import build_model
from easylaunch.build.weights import load_weights
from easylaunch.config.fields import fields_of
from easylaunch.config.tree import with_value
from easylaunch.context import Context
from easylaunch.errors import ConfigError
from easylaunch.hub.pretrained import named_by
from easylaunch.models.layout import Weights
from easylaunch.models.settings import LanguageNetwork, Network, VisionLanguage
from easylaunch.models.settings.recurrent import Recurrent
from easylaunch.objectives.settings import Distill
from easylaunch.schema.loading import resolve

_SHARED_SETTINGS = ("dtype", "attention", "experts_kernel")


class FrozenModel:
    """It is built as shapes only. Its weights load when they are first used."""

    def __init__(self, trained: Context, key: str, name: str, revision: str | None, quantization: str | None) -> None:
        settings = {"pretrained": name, "revision": revision} | ({"quantization": quantization} if quantization else {})
        with named_by(key):
            config = resolve(beneath={"model": settings, "data": {"seq_len": 2}}).config
        if not isinstance(model := config.model, LanguageNetwork):
            raise ConfigError(f"{key}: {name} is no model of text. Give another.")
        if isinstance(trained.config.model, Network):
            for one in fields_of(type(model)).keys() & fields_of(type(trained.config.model)).keys():
                if one in _SHARED_SETTINGS:
                    model = with_value(model, (one,), getattr(trained.config.model, one))
        if not isinstance(model, Recurrent):  # Its decay rates would lose too much precision.
            model = with_value(model, ("param_dtype",), model.dtype_on(trained.mesh.devices.flat[0].platform))
        config = with_value(with_value(config, ("model",), model), ("train",), trained.config.train)
        self.context = Context(config, trained.log, training=False, hosts=trained.hosts, row=trained.row)
        self.context.mesh = trained.mesh
        self.context.record.choices["remat"] = "none"
        # The kernels that the run has chosen for this model are kept, as its own are, so that a resume is exact.
        prefix = f"{key.removeprefix('objective.').split()[0]}{len(trained.frozen_models) or ''}_"
        earlier = trained.inherited.choices.items()
        self.context.inherited.choices = {one.removeprefix(prefix): x for one, x in earlier if one.startswith(prefix)}
        self.layout = self.context.layout = build_model(self.context, announce=False)
        chosen = self.context.record.choices.items()
        trained.record.choices |= {
            prefix + one: value for one, value in chosen if one.startswith(("attention", "experts"))
        }

    @functools.cached_property
    def weights(self) -> Weights:
        return load_weights(self.context, None)


def frozen_model(context: Context, key: str, name: str, revision: str | None, quantization: str | None) -> FrozenModel:
    """The same object for the same `key`, however often the objective is created."""
    if key not in context.frozen_models:
        context.frozen_models[key] = FrozenModel(context, key, name, revision, quantization)
    return context.frozen_models[key]


def teacher_for(context: Context, settings: Distill) -> FrozenModel:
    if not settings.teacher:
        raise ConfigError("objective distill needs a teacher. Set objective.teacher.")
    key = "objective.teacher"
    teacher = frozen_model(context, key, settings.teacher, settings.teacher_revision, settings.teacher_quantization)
    model = teacher.context.config.model
    if model.labels:
        raise ConfigError(f"{key} has a score head, and predicts no tokens. Give a language model.")
    if fault := _vocabulary_fault(context, teacher.context):
        raise ConfigError(f"{key} has another vocabulary: {fault}. Give a teacher with the student's tokenizer.")
    if "pixels" in (context.row or {}) and _image_tokens(model) != _image_tokens(context.config.model):
        raise ConfigError(f"{key} does not read images as the student does. Give one of the same family.")
    if getattr(model, "learned_positions", False) and model.max_position_embeddings < (context.row_length or 0):
        raise ConfigError(f"{key} has only {model.max_position_embeddings} learned positions. Lower data.seq_len.")
    return teacher


def _vocabulary_fault(student: Context, teacher: Context) -> str | None:
    """Embeddings may be padded to different sizes, as long as every token has the same id."""
    if "bytes" in (student.tokenizer.digest, teacher.tokenizer.digest) and student.vocab_size != teacher.vocab_size:
        return f"it has {teacher.vocab_size:,} ids, and the student {student.vocab_size:,}"
    if student.tokenizer.digest == teacher.tokenizer.digest:
        return None
    own, theirs = (context.tokenizer.for_transformers.get_vocab() for context in (student, teacher))
    if differing := sorted(own.items() ^ theirs.items(), key=lambda pair: pair[::-1]):
        token = differing[0][0]
        return f"the id of {token!r} is {theirs.get(token, 'missing')} there, and {own.get(token, 'missing')} here"
    return None


def _image_tokens(model: Any) -> tuple[int, int] | None:
    return (model.image_size, model.tile_tokens) if isinstance(model, VisionLanguage) else None
