# loraga sft configs/llama3-8b.yaml --dataset_name_or_path DATA
#
# An 8B model on the four GPUs of one host. This recipe has not been run: see docs/distributed.md.
model_name_or_path: meta-llama/Llama-3.1-8B
output_dir: outputs/llama3-8b

pipeline_parallel_degree: 2
tensor_parallel_degree: 2
bf16: true  # This is the default on a GPU. With the key, dry_run counts 16-bit weights on any host.
recompute: true

max_length: 2048
per_device_train_batch_size: 2
gradient_accumulation_steps: 16
lr_scheduler_type: cosine
warmup_ratio: 0.03
save_steps: 200
save_total_limit: 3
