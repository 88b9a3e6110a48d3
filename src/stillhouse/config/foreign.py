"""The names that TRL, transformers and PEFT give their settings, for the message that refuses one."""

# Our key, and their names for it.
SAME = {
    "output": "output_dir save_dir",
    "model.name": "model_name_or_path model_name model_id base_model pretrained_model_name_or_path",
    "model.revision": "model_revision",
    "model.attention": "attn_implementation",
    "model.quantize": "load_in_4bit load_in_8bit quantization_config",
    "teacher.name": "teacher_model teacher_model_name_or_path",
    "lora.rank": "r lora_r use_peft",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targets": "target_modules lora_target_modules",
    "data.train": "dataset dataset_name train_dataset train_file data_files",
    "data.validation": "eval_dataset validation_file eval_file",
    "data.validation_share": "test_size validation_split",
    "data.max_length": "max_seq_length max_seq_len block_size cutoff_len",
    "data.columns.text": "dataset_text_field",
    "data.mode": "completion_only_loss assistant_only_loss",
    "loss.on_policy": "lmbda",
    "loss.jsd_beta": "beta",
    "loss.balance": "router_aux_loss_coef",
    "train.epochs": "num_train_epochs num_epochs",
    "train.seed": "data_seed",
    "train.log_every": "logging_steps",
    "train.eval_every": "eval_steps eval_strategy evaluation_strategy",
    "train.save_every": "save_steps save_strategy",
    "train.keep": "save_total_limit",
    "train.patience": "early_stopping_patience",
    "train.best_by": "metric_for_best_model",
    "train.gradient_checkpointing": "activation_checkpointing",
    "optim.name": "optimizer",
    "optim.lr": "learning_rate",
    "optim.schedule": "lr_scheduler_type lr_scheduler scheduler",
    "optim.warmup": "warmup_steps warmup_ratio num_warmup_steps",
    "optim.betas": "adam_beta1 adam_beta2",
    "optim.clip": "max_grad_norm gradient_clipping",
    "engine.precision": "bf16 fp16 dtype torch_dtype mixed_precision",
    "engine.device": "use_cpu device_map",
    "engine.compile": "torch_compile",
    "engine.ranks": "num_processes nproc_per_node",
    "engine.deepspeed_config": "deepspeed",
    "track.wandb": "report_to",
}
BATCH = "Set train.batch_size, the examples per update over all devices. To limit memory, set train.micro_batch_size."
OTHERWISE = {
    **dict.fromkeys(
        ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"), BATCH
    ),
    **dict.fromkeys(("packing", "padding_free"), "Remove it: text is packed wherever the model allows."),
    "resume_from_checkpoint": "Remove it: the same command resumes by itself.",
    "load_best_model_at_end": "Remove it: the run keeps its best model, by train.best_by.",
}


def advice(name: str) -> str | None:
    ours = next((key for key, names in SAME.items() if name in names.split()), None)
    return f"Did you mean {ours}?" if ours else OTHERWISE.get(name)
