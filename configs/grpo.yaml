# loraga grpo configs/grpo.yaml
#
# SmolLM2-135M learns from rewards alone to give a spelt-out number as a digit. It runs on two CPU cores.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name_or_path: ${config_dir}/counts
output_dir: outputs/grpo

reward: final_number
max_new_tokens: 3
temperature: 0.7
num_generations: 4
per_device_train_batch_size: 32
max_steps: 12
learning_rate: 5e-5
