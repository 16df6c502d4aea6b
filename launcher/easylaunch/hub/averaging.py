"""The mean of several checkpoints' weights, for an export."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from easylaunch.checkpoint.index import CheckpointRef, find_checkpoint
from easylaunch.errors import UsageError
from easylaunch.hub.pretrained import PretrainedRun

if TYPE_CHECKING:
    from easylaunch.hub.tensors import Tensors


class AveragedRun(PretrainedRun):
    """A run's settings and tokenizer, with the mean of the weights of `references`: its own steps, or other runs."""

    def __init__(self, run: CheckpointRef, name: str, base: str | None, references: Sequence[str]) -> None:
        checkpoints = [
            find_checkpoint(f"{run.folder.location}@{one}" if one.isdecimal() else one) for one in references
        ]
        if len({one.reference for one in checkpoints}) < max(len(checkpoints), 2):
            raise UsageError("--average needs two or more checkpoints, each named once. Give steps, as in 800 900.")
        own = [one for one in checkpoints if one.folder.location == run.folder.location]
        super().__init__(max(own, key=lambda one: one.step, default=run), name, base)
        self.members = [PretrainedRun(one, one.reference, base) for one in checkpoints]
        for member in self.members:
            if differing := self._differences(member):
                fault = f"{member.checkpoint} has another {differing[0]} than {run.folder}"
                raise UsageError(f"{fault}, so their weights have no mean. Leave it out of --average.")

    def _differences(self, other: PretrainedRun) -> list[str]:
        keys = ["type", *(self.model_config.architecture_keys if self.is_built_in else ())]
        differing = [f"model.{key}" for key in keys if self.config["model"].get(key) != other.config["model"].get(key)]
        if self.record.content.get("data.tokenizer") != other.record.content.get("data.tokenizer"):
            differing.append("data.tokenizer")
        return [key for key in differing if key != "model.max_position_embeddings"]

    def tensors(self) -> "Tensors":
        from easylaunch.hub.tensors import averaged

        first, *others = found = [member.tensors() for member in self.members]
        for member, tensors in zip(self.members[1:], others, strict=True):
            if {name: one.shape for name, one in tensors.items()} != {name: one.shape for name, one in first.items()}:
                raise UsageError(
                    f"{member.checkpoint} has other weights than {self.members[0].checkpoint}. Leave it out."
                )
        return {name: averaged([tensors[name] for tensors in found]) for name in first}
