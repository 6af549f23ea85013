"""Answers a key of LLaMA-Factory, PaddleFormers, TRL or PEFT with the way to say the same here."""

_OURS = {
    "max_length": "cutoff_len max_seq_length max_seq_len model_max_length",
    "src_length": "max_prompt_length max_prompt_len",
    "max_new_tokens": "max_completion_length response_length",
    "target_modules": "lora_target lora_target_modules",
    "lora_rank": "lora_r r",
    "rslora": "use_rslora",
    "lora_plus_scale": "loraplus_lr_ratio",
    "lora_init": "init_lora_weights pissa_init",
    "weight_quantize_algo": "load_in_4bit load_in_8bit quantization_bit quantization_method bnb_4bit_quant_type",
    "recompute": "gradient_checkpointing gradient_checkpointing_kwargs recompute_method recompute_num_layers",
    "eval_split": "val_size test_size val_set_size",
    "dataset_name_or_path": "dataset dataset_name datasets dataset_dir data_files train_file train_dataset_path",
    "dataset_weights": "interleave_probs interleave_prob train_dataset_prob dataset_probs dataset_mixer probabilities",
    "eval_dataset_name_or_path": "eval_dataset validation_file eval_dataset_path",
    "text_field": "dataset_text_field",
    "evaluation_strategy": "eval_strategy",
    "eval_with_do_generation": "predict_with_generate",
    "chat_template": "chat_template_path",
    "zero_padding": "packing neat_packing",
    "use_flash_attention": "flash_attn attn_implementation _attn_implementation attn_impl",
    "model_name_or_path": "base_model model_name model",
    "init_adapter_path": "adapter_name_or_path adapters lora_model_dir peft_model_id",
    "new_special_tokens": "add_special_tokens add_tokens additional_special_tokens",
    "teacher_model_name_or_path": "teacher_model",
    "sharding": "deepspeed fsdp",
    "sharding_parallel_degree": "sharding_parallel_size",
    "tensor_parallel_degree": "tensor_model_parallel_size",
    "pipeline_parallel_degree": "pipeline_model_parallel_size",
    "virtual_pp_degree": "virtual_pipeline_model_parallel_size",
    "data_parallel_degree": "data_parallel_size",
    "num_train_epochs": "num_epochs epochs",
    "learning_rate": "lr",
    "per_device_train_batch_size": "batch_size micro_batch_size",
    "seed": "data_seed",
    "kl_coeff": "beta kl_coef",
    "clip_range_ratio": "epsilon cliprange",
    "clip_range_value": "cliprange_value",
    "updates_per_rollout": "num_iterations num_ppo_epochs",
    "reward": "reward_funcs",
    "beta": "pref_beta dpo_beta",
    "loss_type": "pref_loss dpo_loss_type",
    "label_smoothing": "dpo_label_smoothing",
    "sft_loss_ratio": "pref_ftx rpo_alpha cpo_alpha",
}
_NOT_NEEDED = {
    "The command decides that: loraga sft, dpo, distill, grpo or ppo.": "stage",
    "Every run trains a LoRA adapter.": "finetuning_type fine_tuning use_peft",
    "Only the assistant's turns are learned, and a turn with `loss: false` is not.": (
        "train_on_prompt assistant_only_loss completion_only_loss mask_history train_on_inputs"
    ),
    "loraga dpo always computes the reference once for each pair.": "precompute_ref_log_probs",
    "loss_type decides that: simpo and orpo have no reference.": "reference_free",
    "No code is run from a model's folder.": "trust_remote_code",
    "Every run draws loss.png.": "plot_loss",
    "Large data is tokenized on all cores, and cached until anything that decides its tokens changes.": (
        "overwrite_cache preprocessing_num_workers"
    ),
    "The model's own template is used. For another, give its file in chat_template.": "template template_backend",
    "The format of the rows is detected.": "train_dataset_type eval_dataset_type dataset_type",
    "All rows of the files are used, in one shuffled order. To give each entry a share, set dataset_weights.": (
        "mix_strategy stopping_strategy"
    ),
    "All held-out rows are scored. With dataset_weights, each source also gets its own loss.": (
        "eval_dataset_prob eval_on_each_dataset"
    ),
    "With use_expert_parallel, the experts are spread over data_parallel_degree.": "expert_model_parallel_size",
    "Checkpoints have one format, which any layout loads.": "save_checkpoint_format load_checkpoint_format",
    "Use bf16 or fp16, and fp16_opt_level: O2 for 16-bit weights.": "torch_dtype dtype pure_bf16",
    "Shorten the file, or set max_steps.": "max_samples",
}
ADVICE = {key: f"Here it is called {ours}." for ours, keys in _OURS.items() for key in keys.split()}
ADVICE |= {key: f"Remove it. {reason}" for reason, keys in _NOT_NEEDED.items() for key in keys.split()}
