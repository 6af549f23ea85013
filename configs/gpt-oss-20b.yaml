# loraga sft configs/gpt-oss-20b.yaml --dataset_name_or_path DATA
#
# GPT-OSS-20B on the eight GPUs of one host. Each replica holds 8 of a layer's 32 experts, packed in MXFP4.
# This recipe has not been run on real weights: see docs/families.md.
defaults: llama3-8b.yaml
model_name_or_path: openai/gpt-oss-20b
output_dir: outputs/gpt-oss-20b

pipeline_parallel_degree: 2
tensor_parallel_degree: 1
data_parallel_degree: 4
use_expert_parallel: true

loraga_init_samples: 512  # An expert sees only its share of the tokens.
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
