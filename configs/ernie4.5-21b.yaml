# loraga sft configs/ernie4.5-21b.yaml --dataset_name_or_path DATA
#
# ERNIE 4.5's 21B mixture of experts on the eight GPUs of one host. Each replica holds a quarter of the experts.
# This recipe has not been run on real weights: see docs/families.md.
defaults: llama3-8b.yaml
model_name_or_path: baidu/ERNIE-4.5-21B-A3B-PT
output_dir: outputs/ernie4.5-21b

pipeline_parallel_degree: 2
tensor_parallel_degree: 1
data_parallel_degree: 4
use_expert_parallel: true

loraga_init_samples: 1024  # An expert sees only its share of the tokens.
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
