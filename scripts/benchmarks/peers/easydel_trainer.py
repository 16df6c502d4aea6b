"""The peer: EasyDeL's Trainer on the benchmark model, on the CPU."""

import json
import os
import sys
import tempfile
from typing import Any

from benchmarks.cases import CASES, STEPS, WARM_UP, Case

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # Or later runs would find the first one's work in the home folder.
    "ENABLE_DISTRIBUTED_INIT": "0",
    "WANDB_MODE": "disabled",
    "HF_HUB_OFFLINE": "1",
}


def main(case: Case, scratch: str) -> None:
    os.environ.update(ENVIRONMENT)  # Read on import.
    import datasets
    import easydel
    import jax.numpy as jnp
    import numpy as np
    from flax import nnx

    class Announcing(easydel.Trainer):
        def on_step_end(self, state: Any, metrics: Any, step: int) -> tuple[Any, Any]:
            """The Trainer has already waited for the step's results."""
            if step == 1 or step % WARM_UP == 0:
                print(json.dumps({"step": step}), flush=True)
            return state, metrics

    shape = easydel.LlamaConfig(
        **case.shape,
        max_position_embeddings=case.seq_len,
        use_cache=False,
        attn_mechanism="vanilla",
        attn_dtype=jnp.float32,
        gradient_checkpointing=easydel.EasyDeLGradientCheckPointers.NONE,
    )
    model = easydel.LlamaForCausalLM(shape, dtype=jnp.float32, param_dtype=jnp.float32, rngs=nnx.Rngs(0))
    ids = np.random.default_rng(0).integers(
        case.shape["vocab_size"], size=(STEPS * case.batch_size, case.seq_len), dtype=np.int32
    )
    rows = datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": np.ones_like(ids)}).with_format("numpy")
    arguments = easydel.TrainingArguments(
        model_name="peer",
        save_directory=scratch,
        num_train_epochs=1,
        max_training_steps=STEPS,
        total_batch_size=case.batch_size,
        max_length=case.seq_len,
        optimizer=easydel.EasyDeLOptimizers.ADAMW,
        learning_rate=3e-4,
        extra_optimizer_kwargs={"b2": 0.95},
        weight_decay=0.1,
        clip_grad=1.0,
        scheduler=easydel.EasyDeLSchedulers.COSINE,
        loss_config=easydel.LossConfig(chunk_block_size=None),  # The default loss is rematerialized in blocks.
        shuffle_train_dataset=False,
        performance_mode=True,
        use_wandb=False,
        log_grad_norms=False,
        log_steps=WARM_UP,
        progress_bar_type="json",
        weight_distribution_log_steps=0,
        verbose=False,
        resume_if_possible=False,
        do_last_save=False,
        save_tpu_preemption_checkpoints=False,
    )
    Announcing(arguments=arguments, model=model, dataset_train=rows).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(CASES[sys.argv[1]], scratch)
