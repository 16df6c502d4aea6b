"""The peer: MaxText's trainer on the benchmark model, on the CPU."""

import json
import os
import sys
import tempfile
from typing import Any

from benchmarks.cases import CASES, STEPS, WARM_UP, Case

SETTINGS = {
    "decoder_block": "llama2",
    "logits_via_embedding": False,
    "dtype": "float32",
    "weight_dtype": "float32",
    "attention": "dot_product",
    "remat_policy": "none",
    "scan_layers": False,  # Scanned layers are rematerialized in full, even under the policy "none".
    "enable_dropout": False,
    "opt_type": "adamw",
    "learning_rate": 3e-4,
    "adam_b2": 0.95,
    "adam_weight_decay": 0.1,
    "gradient_clipping_threshold": 1.0,
    "steps": STEPS,
    "dataset_type": "synthetic",
    "packing": False,
    "run_name": "peer",
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "jax_cache_dir": "",  # Every run compiles, and leaves nothing in the home folder.
    "enable_checkpointing": False,
    "enable_tensorboard": False,
    "log_config": False,
    "monitor_step_time_deviation": False,
    "enable_gcp_goodput_metrics": False,
    "enable_gcp_step_deviation_metrics": False,
}


def main(case: Case, scratch: str) -> None:
    os.environ.update(DECOUPLE_GCLOUD="TRUE", JAX_PLATFORMS="cpu", HF_HUB_OFFLINE="1")  # Read on import.
    import jax
    from maxtext.trainers.pre_train import train
    from maxtext.utils.globals import MAXTEXT_CONFIGS_DIR

    iterate = train.training_loop_iteration

    def announce(on_device: dict[str, Any], on_host: dict[str, Any], constants: dict[str, Any]) -> Any:
        """MaxText has no callbacks, and its own log is a step late."""
        metrics = iterate(on_device, on_host, constants)
        step = on_host["step"] + 1
        if step == 1 or step % WARM_UP == 0:
            jax.block_until_ready(on_device["state"])
            print(json.dumps({"step": step}), flush=True)
        return metrics

    train.training_loop_iteration = announce
    names = (
        "vocab_size",
        "base_emb_dim",
        "base_mlp_dim",
        "base_num_decoder_layers",
        "base_num_query_heads",
        "base_num_kv_heads",
    )
    shape = dict(
        zip(names, case.sizes, strict=True), head_dim=case.shape["hidden_size"] // case.shape["num_attention_heads"]
    )
    run = {
        "per_device_batch_size": case.batch_size,
        "max_target_length": case.seq_len,
        "base_output_directory": scratch,
    }
    flags = [f"{key}={json.dumps(value)}" for key, value in (SETTINGS | shape | run).items()]
    train.main([sys.argv[0], os.path.join(MAXTEXT_CONFIGS_DIR, "base.yml"), *flags])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(CASES[sys.argv[1]], scratch)
