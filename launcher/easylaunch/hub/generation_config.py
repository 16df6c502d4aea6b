"""A run's generation config, and the tokens that end a reply."""

from typing import TYPE_CHECKING, Any

from easylaunch.runs.record import RunRecord

if TYPE_CHECKING:
    pass


def trained_generation(record: RunRecord) -> dict[str, Any]:
    """A run's generation config: its base model's, with the trained chat template's end of turn as a stop token."""
    base = record.base or {}
    ending = record.end_of_turn
    inherited = base.get("generation", {}).items()
    config = {key: value for key, value in inherited if base["same_tokenizer"] or not key.endswith("_token_id")}
    return config | {"eos_token_id": stop_ids(config, ending if isinstance(ending, int) else None)}


def stop_ids(generation: dict[str, Any], another: int | None) -> list[int]:
    earlier = generation.get("eos_token_id")
    ids = [*(earlier if isinstance(earlier, list) else [earlier]), another]
    return list(dict.fromkeys(one for one in ids if one is not None))
