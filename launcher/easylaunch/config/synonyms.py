"""What other trainers call a key."""

SYNONYMS = {
    "learning_rate": "lr",
    "beta1": "b1",
    "beta2": "b2",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "max_length": "seq_len",
    "max_seq_length": "seq_len",
    "block_size": "seq_len",
    "max_grad_norm": "clip_norm",
    "grad_clip": "clip_norm",
    "output_dir": "run_dir",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "gradient_accumulation_steps": "micro_batch_size",
    "gradient_checkpointing": "remat",
}
