"""Answers a key of LLaMA-Factory, TRL or PEFT with the way to say the same here."""

_OURS = {
    "max_length": "cutoff_len max_seq_length max_seq_len model_max_length",
    "src_length": "max_prompt_length",
    "max_new_tokens": "max_completion_length response_length",
    "target_modules": "lora_target lora_target_modules",
    "lora_rank": "lora_r r",
    "rslora": "use_rslora",
    "lora_plus_scale": "loraplus_lr_ratio",
    "lora_init": "init_lora_weights pissa_init",
    "weight_quantize_algo": "load_in_4bit load_in_8bit quantization_bit quantization_method bnb_4bit_quant_type",
    "recompute": "gradient_checkpointing gradient_checkpointing_kwargs",
    "eval_split": "val_size test_size val_set_size",
    "dataset_name_or_path": "dataset dataset_name datasets dataset_dir data_files train_file",
    "eval_dataset_name_or_path": "eval_dataset validation_file",
    "text_field": "dataset_text_field",
    "evaluation_strategy": "eval_strategy",
    "eval_with_do_generation": "predict_with_generate",
    "chat_template": "chat_template_path",
    "zero_padding": "packing neat_packing",
    "use_flash_attention": "flash_attn attn_implementation",
    "model_name_or_path": "base_model model_name model",
    "resume_from_checkpoint": "adapter_name_or_path",
    "sharding": "deepspeed fsdp",
    "num_train_epochs": "num_epochs epochs",
    "learning_rate": "lr",
    "per_device_train_batch_size": "batch_size micro_batch_size",
    "seed": "data_seed",
    "kl_coeff": "beta kl_coef",
    "clip_range_ratio": "epsilon cliprange",
    "clip_range_value": "cliprange_value",
    "updates_per_rollout": "num_iterations num_ppo_epochs",
    "reward": "reward_funcs",
}
_NOT_NEEDED = {
    "The command decides that: trainer.sft, trainer.grpo or trainer.ppo.": "stage",
    "Every run trains a LoRA adapter.": "finetuning_type use_peft",
    "Only the assistant's turns are learned, and a turn with `loss: false` is not.": (
        "train_on_prompt assistant_only_loss completion_only_loss mask_history train_on_inputs"
    ),
    "No code is run from a model's folder.": "trust_remote_code",
    "Every run draws loss.png.": "plot_loss",
    "Each run tokenizes its data afresh, once on each host.": "overwrite_cache preprocessing_num_workers",
    "The model's own template is used. For another, give its file in chat_template.": "template",
    "Use bf16 or fp16, and fp16_opt_level: O2 for 16-bit weights.": "torch_dtype dtype pure_bf16",
    "Shorten the file, or set max_steps.": "max_samples",
}
ADVICE = {key: f"Here it is called {ours}." for ours, keys in _OURS.items() for key in keys.split()}
ADVICE |= {key: f"Remove it. {reason}" for reason, keys in _NOT_NEEDED.items() for key in keys.split()}
