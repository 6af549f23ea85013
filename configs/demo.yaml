# python tools/make_example_data.py outputs/example-data
# python -m trainer.sft --config configs/demo.yaml
#
# SmolLM2-135M on two pipeline stages. It runs on two CPU cores.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name_or_path: outputs/example-data
output_dir: outputs/demo

pipeline_parallel_degree: 2
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
max_steps: 12
