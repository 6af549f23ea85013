# loraga sft configs/demo.yaml
#
# SmolLM2-135M learns to rewrite orders as records, on two pipeline stages. It runs on two CPU cores.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name_or_path: ${config_dir}/orders
prompt_template: "Order: {src}\nRecord:"
output_dir: outputs/demo

pipeline_parallel_degree: 2
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
max_steps: 12
