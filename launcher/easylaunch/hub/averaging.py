"""The mean of several checkpoints' weights, for an export."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from easylaunch.checkpoint.index import CheckpointRef, find_checkpoint
from easylaunch.errors import UsageError
from easylaunch.hub.configs import canonical_architecture
from easylaunch.hub.parts import settings_in
from easylaunch.hub.pretrained import PretrainedRun
from easylaunch.models.settings import LanguageNetwork

if TYPE_CHECKING:
    from easylaunch.hub.tensors import Tensors


class AveragedRun(PretrainedRun):
    """A run's settings and tokenizer, with the mean of the weights of `references`: its own steps, or other runs."""

    def __init__(self, run: CheckpointRef, name: str, base: str | None, references: Sequence[str]) -> None:
        checkpoints = [
            find_checkpoint(f"{run.folder.location}@{one}" if one.isdecimal() else one) for one in references
        ]
        has_repeats = len({one.reference for one in checkpoints}) < len(checkpoints)
        if len(checkpoints) < 2 or has_repeats:
            raise UsageError("--average needs two or more checkpoints, each named once. Give steps, as in 800 900.")
        own = [one for one in checkpoints if one.folder.location == run.folder.location]
        super().__init__(max(own, key=lambda one: one.step, default=run), name, base)
        self.members = [PretrainedRun(one, one.reference, base) for one in checkpoints]
        for member in self.members:
            if differing := self._differences(member):
                fault = f"{member.checkpoint} has another {differing[0]} than {run.folder}"
                raise UsageError(f"{fault}, so their weights have no mean. Leave it out of --average.")

    def _differences(self, other: PretrainedRun) -> list[str]:
        own, theirs = _meaning(self), _meaning(other)
        return [key for key in own | theirs if own.get(key) != theirs.get(key)]

    def tensors(self) -> "Tensors":
        from easylaunch.hub.tensors import averaged

        found = [member.tensors() for member in self.members]
        first, *others = found
        for member, tensors in zip(self.members[1:], others, strict=True):
            if {name: one.shape for name, one in tensors.items()} != {name: one.shape for name, one in first.items()}:
                raise UsageError(
                    f"{member.checkpoint} has other weights than {self.members[0].checkpoint}. Leave it out."
                )
        return {name: averaged([tensors[name] for tensors in found]) for name in first}


def _meaning(run: PretrainedRun) -> dict[str, Any]:
    """The settings that give a run's weights their meaning, by key."""
    model = {"type": run.config["model"]["type"]}
    if run.is_built_in:
        model |= canonical_architecture(run.model_config) | settings_in(run.config["model"])
        model.pop("max_position_embeddings", None)
        if isinstance(run.model_config, LanguageNetwork):
            model["labels"] = run.model_config.labels
    found = {f"model.{key}": value for key, value in model.items()}
    return found | {"data.tokenizer": run.record.content.get("data.tokenizer")}
