"""run.json: everything that a run records about itself."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from easylaunch.credentials import without_secrets

FORMAT_VERSION = 1
_WRITTEN_IF_NONE = ("error", "loss_jump", "job", "git_commit", "git_dirty")


@dataclass
class RunRecord:
    """The contents of run.json. A field that an earlier release did not write takes its default."""

    format_version: int = FORMAT_VERSION

    # Its status and progress.
    status: str = "unknown"
    step: int = 0
    """The step of the newest checkpoint."""
    error: str | None = None
    eval_loss: float | None = None
    loss_jump: int | None = None
    """The step at which the loss jumped, if it has not come back."""
    job: str | None = None
    """The name of the submitted job that last ran it."""

    # Its identity and its history.
    id: str | None = None
    """The run's unique id. None until the run begins to train."""
    attempt: str | None = None
    """A random id that is renewed at each start. Version 0.1 wrote none."""
    branch: str | None = None
    """A random id that is renewed whenever steps are repeated, after a rewind or a damaged checkpoint."""
    revised: bool = False
    """Whether a resume has changed settings or code that affect the result."""
    reopened_at: int | None = None
    """The step at which the run had finished, if it has been extended since."""
    rewound_to: str | None = None
    """What followed the @ of the last `resume RUN@...`."""
    rewound_step: int | None = None
    """The step that `rewound_to` meant then."""
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    """The first step and the digest of each evaluation set that it has had."""

    # Its inputs.
    content: dict[str, str] = field(default_factory=dict)
    """Hashes of the training data, the tokenizer and the template, by key."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each hub data set. A resume uses the same commits."""
    sources: dict[str, Any] = field(default_factory=dict)
    """The hash and the origin of each file in sources/."""
    unsaved_code: str | None = None
    """A hash of the user's code that is not in a file, such as classes defined in a notebook."""
    base: dict[str, Any] | None = None
    """The pretrained model's name, revision, digest and generation config."""
    family: dict[str, Any] | None = None
    """The arguments of `register_family`, if the model is of a user's family."""
    forked_from: str | None = None
    trunk: str | None = None
    """For a branch, the checkpoint that it began with, as RUN@STEP."""
    tokenizer_files: list[str] | None = None

    # Values determined while building the run.
    total_steps: int | None = None
    parameters: int = 0
    choices: dict[str, Any] = field(default_factory=dict)
    """The value chosen for each "auto" setting."""
    reasons: dict[str, str] = field(default_factory=dict)
    """The reason for each automatic choice that has one, by key."""
    shape: dict[str, Any] = field(default_factory=dict)
    """Settings of the model that depend on the tokenizer or the data, for an export."""
    token_ids: list[int] = field(default_factory=list)
    """The tokens whose embedding rows an adapter trains."""
    new_weights: list[str] = field(default_factory=list)
    """Under LoRA, the model's weights that the pretrained model lacks. They train whole."""
    unused_base_weights: list[str] = field(default_factory=list)
    """Under LoRA, the pretrained model's weights that the model lacks. An export leaves them out."""
    chat_tokens: dict[str, int] | None = None
    """The special tokens that the chat template inserts. None unless the run trains on chats or preference pairs."""
    end_of_turn: int | str | None = None
    stop_ids: list[int] | None = None
    """The tokens that end a reply, if the run generates as it trains."""
    chat_template_kwargs: dict[str, Any] | None = None
    parses_special_tokens: bool = False
    row_rules: int = 1
    """The version of the rules that turn rows into tokens."""

    # The hardware and software that it ran on.
    devices: dict[str, Any] = field(default_factory=dict)
    processes: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    git_dirty: bool | None = None

    @property
    def first_step(self) -> int:
        return int(self.trunk.rpartition("@")[2]) if self.trunk else 0

    @classmethod
    def from_json(cls, content: bytes) -> "RunRecord | None":
        """Parses run.json. Returns None if the content is damaged, or was written by another program."""
        try:
            values = json.loads(content)
        except ValueError:
            return None
        if not isinstance(values, dict) or not isinstance(values.get("format_version"), int):
            return None
        return cls(**{one.name: values[one.name] for one in dataclasses.fields(cls) if one.name in values})

    def to_json(self) -> bytes:
        values = {name: value for name, value in vars(self).items() if value is not None or name in _WRITTEN_IF_NONE}
        return json.dumps(without_secrets(values), indent=2, default=str).encode() + b"\n"

    def updated_with(self, other: "RunRecord") -> "RunRecord":
        """A copy with each field of `other` that is not at its default."""
        defaults = vars(RunRecord())
        return dataclasses.replace(self, **{name: one for name, one in vars(other).items() if one != defaults[name]})
