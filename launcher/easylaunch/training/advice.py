"""What a user should know of a pretrained model as a run starts from it."""

import numpy as np

from easylaunch.context import Context
from easylaunch.hub.names import EMBEDDING, HEAD
from easylaunch.hub.pretrained import Run
from easylaunch.hub.tensors import Tensor, Tensors


def advise(context: Context, tensors: Tensors) -> None:
    config, base = context.config, context.pretrained
    if base and base.dropout:
        rates = ", ".join(f"{key} {rate}" for key, rate in base.dropout.items())
        context.log.info(
            f"The pretrained model's dropout ({rates}) is not used: model.dropout is {config.model.dropout}."
        )
    if isinstance(base, Run) and config.lora.rank:
        context.log.info(f"The adapter will always need {base.saved}. Keep that checkpoint, or start from its export.")
    matrices = [tensors[name] for name in (EMBEDDING, HEAD) if name in tensors and not config.lora.trains(name)]
    frozen = {
        token: one for token, one in context.facts.get("chat_tokens", {}).items() if token not in config.lora.tokens
    }
    added = list(context.tokenizer.for_transformers.added_tokens_decoder) if frozen and matrices else []
    if idle := [
        token for token, one in frozen.items() if any(_is_untrained(matrix, one, added) for matrix in matrices)
    ]:
        flags = " ".join(map(repr, [*config.lora.tokens, *idle]))
        context.log.warning(
            f"The chat template writes {', '.join(idle)}, which the pretrained model seems never to have learned, and "
            f"LoRA leaves their rows frozen. To train those rows: --lora.tokens {flags}"
        )


def _is_untrained(matrix: Tensor, token: int, added: list[int]) -> bool:
    """A row that no text has used is nearly zero, or the mean row, or has drifted together with other unused ones."""

    def row(number: int) -> np.ndarray:
        return matrix.rows(number, number + 1).whole()[0].astype(np.float32)

    if token >= matrix.shape[0]:
        return False
    sample = np.stack([row(number) for number in np.linspace(0, matrix.shape[0] - 1, 64, dtype=int)])
    others = [0 * sample[0], *(row(one) for one in added[-64:] if one != token and one < matrix.shape[0])]
    spread = np.median(np.linalg.norm(sample - sample.mean(0), axis=1))
    return bool(np.linalg.norm(np.stack([*others, sample.mean(0)]) - row(token), axis=1).min() < 0.1 * spread)
