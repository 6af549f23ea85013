# On each of eight hosts:
#   python -m paddle.distributed.launch --master HOST0:8090 --nnodes 8 --devices 0,1,2,3,4,5,6,7 \
#       loraga sft configs/llama3-70b.yaml --dataset_name_or_path DATA --output_dir SHARED
#
# A 70B model on 64 GPUs. This recipe has not been run: see docs/distributed.md.
defaults: llama3-8b.yaml
model_name_or_path: meta-llama/Llama-3.1-70B
output_dir: outputs/llama3-70b

pipeline_parallel_degree: 8
tensor_parallel_degree: 8
sequence_parallel: true
per_device_train_batch_size: 1
gradient_accumulation_steps: 64
