"""The keys of TRL, transformers, PEFT, Axolotl and LLaMA-Factory: our key for each, or why there is none."""

from fnmatch import fnmatchcase
from typing import NamedTuple


class Synonym(NamedTuple):
    key: str | None
    """Our key. None if there is no such setting."""
    note: str = ""
    """How the value converts, or why there is no key. It may name only keys that every config has."""


def _ours(key: str | None, theirs: str, note: str = "") -> dict[str, Synonym]:
    return dict.fromkeys(theirs.split(), Synonym(key, note))


def _none(theirs: str, reason: str) -> dict[str, Synonym]:
    return _ours(None, theirs, reason)


_WHOLE_STEPS = "It is a whole number of steps, not a share of the run."

_MODEL = {
    **_ours("model.pretrained", "model model_name_or_path base_model"),
    **_ours("model.pretrained", "lora_model_dir adapter_name_or_path", "It also takes an adapter's folder."),
    **_ours("model.revision", "model_revision revision_of_model"),
    **_ours("model.num_hidden_layers", "num_layers"),
    **_ours("model.num_attention_heads", "num_heads"),
    **_ours("model.dtype", "bf16 bfloat16 torch_dtype", "Its default is bfloat16 on accelerators."),
    **_ours("model.dtype", "fp16 float16", "Give bfloat16: float16 cannot train."),
    **_ours("model.dtype", "bf16_full_eval fp16_full_eval", "It holds for evaluation too."),
    **_ours("model.new_tokens", "resize_vocab", "It is the number of rows to add to the vocabulary."),
    **_ours("model.special_tokens", "special_tokens tokens", "It lists the tokens to add; see also model.new_tokens."),
    **_ours("model.param_dtype", "pure_bf16", "True is bfloat16."),
    **_ours("model.precision", "tf32", "True is the default; false is highest."),
    **_ours("model.matmul", "fp8", "True is fp8."),
    **_ours(
        "model.remat",
        "gradient_checkpointing activation_checkpointing",
        "True is full and false is none; the default picks the fastest that fits.",
    ),
    **_ours(
        "model.attention",
        "attn_implementation flash_attention flash_attn sdp_attention xformers_attention flex_attention",
        "Its default picks the fastest kernel, so you can leave it out.",
    ),
    **_ours("model.quantization", "load_in_4bit", "True is nf4."),
    **_ours("model.quantization", "load_in_8bit", "True is int8."),
    **_ours("model.quantization", "quantization_bit bnb_4bit_quant_type", "4 bits are nf4, and 8 are int8."),
    **_none("model_type tokenizer_type base_model_config is_*_derived_model", "The model's own files say this."),
    **_none("hf_use_auth_token", "`hf auth login` or HF_TOKEN gives access to the hub."),
    **_none("trust_remote_code", "The architectures are built in, and a model's own code never runs."),
    **_none("model_init_kwargs overrides_of_model_*", "Each option is a key of the model section."),
    **_none("bnb_* use_bnb_nested_quant quantization_method gptq", "Weights are quantized as they load."),
}
_LORA = {
    **_ours("lora.rank", "r lora_r lora_rank"),
    **_ours("lora.rank", "use_peft adapter finetuning_type", "Above 0 it turns LoRA on; on a quantized model, QLoRA."),
    **_ours("lora.alpha", "lora_alpha"),
    **_ours("lora.alpha", "use_rslora peft_use_rslora", "For rsLoRA's scale, multiply it by the root of the rank."),
    **_ours("lora.dropout", "lora_dropout"),
    **_ours(
        "lora.targets",
        "target_modules lora_target_modules lora_target lora_target_linear",
        "It is a list of patterns; leave it out to adapt all linear layers.",
    ),
    **_ours("lora.also_train", "modules_to_save lora_modules_to_save additional_target"),
    **_ours("lora.tokens", "trainable_token_indices"),
    **_none("task_type lora_task_type lora_fan_in_fan_out", "It follows from the model."),
    **_none("use_dora peft_use_dora loraplus_* relora_* lora_target_parameters", "Only plain LoRA is supported."),
}
_DATA = {
    **_ours("data.path", "data dataset dataset_name train_dataset data_files", "It takes files, folders or a hub id."),
    **_ours(
        "data.path",
        "datasets",
        "It takes files, folders or a hub id. For several data sets with weights, set data.type to mix.",
    ),
    **_ours("data.path", "dataset_dir", "Give the files' own paths: there is no registry of data sets."),
    **_ours("data.streaming", "pretraining_dataset dataset_streaming"),
    **_ours("data.subset", "dataset_config dataset_config_name"),
    **_ours("data.split", "dataset_train_split"),
    **_ours("data.eval_split", "dataset_test_split"),
    **_ours("data.eval_path", "eval_dataset test_datasets"),
    **_ours("data.eval_fraction", "val_set_size val_size test_split_size", "It is a share of the rows, not a count."),
    **_ours("data.columns", "dataset_text_field"),
    **_ours("data.seq_len", "max_length max_seq_length block_size sequence_len cutoff_len"),
    **_ours("data.truncation", "truncation_mode"),
    **_ours("data.packing", "sample_packing neat_packing padding_free"),
    **_ours(
        "data.train_on", "assistant_only_loss completion_only_loss", "True is assistant, the default; false is all."
    ),
    **_ours("data.train_on", "train_on_inputs train_on_prompt", "False is assistant, the default; true is all."),
    **_ours("data.chat_template", "chat_template_path chat_template_jinja"),
    **_ours("data.chat_template", "chat_template template", "Leave it out to use the tokenizer's own."),
    **_ours("data.tokenizer", "tokenizer_config tokenizer_name"),
    **_ours("data.tokenizer", "eos_token", "The end token is the tokenizer's, and in chats the template's."),
    **_ours("data.cache_dir", "dataset_prepared_path tokenized_path"),
    **_ours("data.max_rows", "max_samples max_train_samples"),
    **_ours("data.transform", "formatting_func"),
    **_none("default_system_message", "Put a system message in the rows, or in the chat template."),
    **_none("roles_to_train train_on_eos train_on_eot eot_tokens", "Each assistant turn trains, with its end of turn."),
    **_none("pad_token pad_to_*", "Every row is padded to the same length, and the padding is masked."),
    **_none("eval_packing eval_sample_packing", "Evaluation data is packed if the training data is."),
    **_none(
        "packing_strategy sample_packing_* group_by_length train_sampling_strategy length_column_name",
        "Packing is built in, and leaves little padding.",
    ),
    **_none("shuffle_dataset shuffle_merged_datasets", "The rows are always shuffled, by the seed."),
    **_none("overwrite_cache", "The token cache is built again when the data or the tokenizer changes."),
    **_none(
        "dataloader_* dataset_num_proc dataset_processes preprocessing_num_workers dataset_kwargs",
        "Loading and tokenizing need no tuning.",
    ),
    **_none("remove_unused_columns label_names", "Only the columns of the data's format are read."),
}
_OPTIMIZATION = {
    **_ours("optimizer.type", "optimizer optim", "adamw, the default, stands for every fused, paged or 8-bit AdamW."),
    **_ours("optimizer.lr", "learning_rate"),
    **_ours("optimizer.b1", "beta1 adam_beta1"),
    **_ours("optimizer.b2", "beta2 adam_beta2"),
    **_ours("optimizer.eps", "adam_epsilon"),
    **_ours("optimizer.clip_norm", "max_grad_norm grad_clip"),
    **_ours("scheduler.type", "scheduler lr_scheduler lr_scheduler_type"),
    **_ours("scheduler.warmup_ratio", "warmup_ratio"),
    **_ours("optimizer.groups", "lr_groups embedding_lr embedding_lr_scale"),
    **_ours("scheduler.min_lr_factor", "cosine_min_lr_ratio"),
    **_ours(
        "train.batch_size",
        "gradient_accumulation_steps",
        "Set it to the per-device batch size × the accumulation steps × the devices.",
    ),
    **_ours(
        "train.micro_batch_size",
        "per_device_train_batch_size micro_batch_size",
        "It only affects memory and speed: train.batch_size is the rows of an update, over all devices.",
    ),
    **_ours("train.micro_batch_size", "auto_find_batch_size", "Its default picks the fastest that fits."),
    **_ours("train.steps", "max_steps", "For -1, leave it out."),
    **_ours("train.epochs", "num_train_epochs num_epochs"),
    **_ours("train.freeze", "unfrozen_parameters", "It lists the opposite: the weights that do not train."),
    **_ours("train.deterministic", "full_determinism"),
    **_ours("seed", "data_seed", "One seed serves the weights and the data."),
    **_ours("objective.type", "rl stage pref_loss", "SFT and pre-training are lm, and rm is reward."),
    **_ours("objective.beta", "rl_beta dpo_beta pref_beta orpo_alpha kto_beta"),
    **_ours("objective.label_smoothing", "dpo_label_smoothing"),
    **_ours("objective.reference", "precompute_ref_log_probs", "True is cached, the default; false is live."),
    **_ours("objective.rewards", "reward_funcs reward_model reward_model_name_or_path", "Write file.py:function."),
    **_ours("objective.teacher", "teacher_model teacher_model_name_or_path"),
    **_ours("objective.teacher_revision", "teacher_model_revision"),
    **_ours("objective.desirable_weight", "kto_desirable_weight kto_chosen_weight"),
    **_ours("objective.undesirable_weight", "kto_undesirable_weight kto_rejected_weight"),
    **_ours("objective.log_replies_every", "log_completions num_completions_to_print", "It counts steps."),
    **_ours("train.batch_size", "generation_batch_size steps_per_generation", "It counts a step's prompts."),
    **_ours("model.labels", "num_labels id2label", "It lists their names. By default the data gives them."),
    **_none(
        "use_vllm vllm vllm_* use_transformers_*", "Replies come from the run's own weights, with no other engine."
    ),
    **_none("optim_args lr_scheduler_kwargs", "Each option is a key of the optimizer or scheduler section."),
    **_none("average_tokens_across_devices", "The loss is always the mean over the whole batch."),
    **_ours("model.router_aux_loss_coef", "router_aux_loss_coef"),
    **_none("disable_dropout", "There is no dropout unless you set it."),
    **_none(
        "neftune_noise_alpha label_smoothing_factor loss_weights ld_alpha rpo_alpha f_divergence_type "
        "f_alpha_divergence_coef use_weighting dpo_use_weighting discopop_tau sync_ref_model ref_model_* "
        "optim_target_modules top_entropy_quantile entropy_coef off_policy_mask_threshold",
        "The method is not built in.",
    ),
}
_RUN = {
    **_ours("run_dir", "output_dir"),
    **_ours("eval.every", "eval_steps", _WHOLE_STEPS),
    **_ours("eval.every", "eval_strategy evaluation_strategy evals_per_epoch", "It counts steps, not epochs."),
    **_ours("checkpoint.every", "save_steps", _WHOLE_STEPS),
    **_ours("checkpoint.every", "save_strategy saves_per_epoch", "It counts steps, not epochs."),
    **_ours("checkpoint.keep", "save_total_limit"),
    **_ours("checkpoint.weights_only", "save_only_model", "The newest checkpoint stays whole."),
    **_ours("checkpoint.keep_best", "load_best_model_at_end", "At 1 it keeps the best checkpoint, as RUN@best."),
    **_ours("checkpoint.best_metric", "metric_for_best_model", "Metrics are named as in eval/accuracy."),
    **_ours("checkpoint.best_mode", "greater_is_better", "True is max."),
    **_ours("hooks", "early_stopping_patience", "Add a hook whose type is early_stopping, with that patience."),
    **_ours("log.every", "logging_steps logging_strategy", _WHOLE_STEPS),
    **_ours("log.progress", "disable_tqdm", "True is plain."),
    **_ours("log.tensorboard", "use_tensorboard"),
    **_ours("log.wandb.project", "report_to", "Setting it turns W&B on. TensorBoard is on by default."),
    **_ours("log.wandb.project", "wandb_project"),
    **_ours("log.wandb.entity", "wandb_entity"),
    **_ours("log.wandb.name", "wandb_name run_name"),
    **_ours("log.wandb.mode", "wandb_mode"),
    **_ours("log.all_hosts", "log_on_each_node"),
    **_ours("debug", "log_level log_level_replica", "True gives verbose logs."),
    **_none(
        "resume_from_checkpoint auto_resume_from_checkpoints ignore_data_skip restore_callback_*",
        "The same command resumes a run.",
    ),
    **_none("overwrite_output_dir", "`easylaunch train --overwrite` starts a run again."),
    **_none("do_train do_eval do_predict", "The command says what to do, and held-out data is always evaluated."),
    **_none("per_device_eval_batch_size eval_batch_size precompute_ref_batch_size", "Training's batch size is used."),
    **_none(
        "eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics "
        "include_for_metrics prediction_loss_only",
        "Evaluation adds up its metrics batch by batch, and keeps no predictions.",
    ),
    **_none("enable_jit_checkpoint", "SIGTERM always saves a checkpoint."),
    **_none("save_on_each_node", "The hosts write one checkpoint together."),
    **_none("skip_memory_metrics", "Memory is logged where the device reports it."),
    **_ours("hooks", "eval_max_new_tokens eval_table_size", "A hook whose type is samples generates text."),
    **_none("eval_on_start eval_delay", "Evaluations come at the steps of eval.every; `easylaunch eval` runs one now."),
    **_none("push_to_hub hub_* save_safetensors", "`easylaunch export` writes safetensors, and --push uploads them."),
    **_none("plot_loss", "`easylaunch report` plots a run."),
    **_none("logging_dir logging_first_step include_*tokens*", "Losses and token counts are logged in the run folder."),
    **_none("wandb_watch wandb_log_model wandb_run_id", "W&B gets the metrics and the config, under the run's own id."),
    **_none("use_mlflow mlflow_* use_comet comet_* trackio_*", "Metrics go to the run folder, TensorBoard and W&B."),
    **_none("loss_watchdog_* logging_nan_inf_filter", "The run watches for non-finite steps by itself."),
    **_none("strict", "Every key is always checked."),
}
_HARDWARE = {
    **_ours("mesh.fsdp", "fsdp fsdp_config fsdp_version deepspeed", "By default all devices share the weights."),
    **_ours("mesh.tensor", "tensor_parallel_size"),
    **_ours("mesh.sequence", "context_parallel_size sequence_parallel_degree"),
    **_ours("mesh", "parallelism_config device_map"),
    **_ours("train.memory_limit", "gpu_memory_limit max_memory"),
    **_none(
        "ddp_* local_rank accelerator_config ignore_bias_buffers",
        "JAX connects the devices, and the launcher is detected.",
    ),
    **_none("use_cpu", "JAX_PLATFORMS=cpu in the environment does that."),
    **_none(
        "torch_compile* use_liger_kernel enable_liger_kernel liger_* lora_*_kernel cut_cross_entropy use_unsloth",
        "The whole step is always compiled, with fused kernels.",
    ),
    **_none(
        "*_checkpointing_kwargs activation_offloading torch_empty_cache_steps use_cache",
        "It is PyTorch's. `easylaunch plan` shows how the run fits in memory.",
    ),
    **_none("plugins", "Fused kernels are built in, and your own code goes in hooks."),
}
SYNONYMS = _MODEL | _LORA | _DATA | _OPTIMIZATION | _RUN | _HARDWARE
"""Each synonym by the other trainer's name for it, in which * matches any text."""


def synonym_of(name: str) -> Synonym | None:
    name = name.lower().replace("-", "_")
    matches = (synonym for pattern, synonym in SYNONYMS.items() if "*" in pattern and fnmatchcase(name, pattern))
    return SYNONYMS.get(name) or next(matches, None)
