# loraga sft configs/qwen3-8b-nf4.yaml --dataset_name_or_path DATA
#
# Qwen3-8B in 4 bits on one GPU. This recipe has not been run: see docs/quantization.md.
defaults: qwen3-8b.yaml
output_dir: outputs/qwen3-8b-nf4

pipeline_parallel_degree: 1
tensor_parallel_degree: 1
weight_quantize_algo: nf4
loraga_estimator: sketch  # The exact gradient would be four times the size of the quantized model.

per_device_train_batch_size: 1
gradient_accumulation_steps: 32
