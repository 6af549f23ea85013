# loraga sft configs/gsm8k.yaml
#
# SmolLM2-135M on GSM8K. Put train.jsonl and test.jsonl from github.com/openai/grade-school-math
# (MIT licence) into data/gsm8k/.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name_or_path: data/gsm8k/train.jsonl
eval_dataset_name_or_path: data/gsm8k/test.jsonl
src_field: question
tgt_field: answer
prompt_template: "Question: {src}\nAnswer:\n"
output_dir: outputs/gsm8k

pipeline_parallel_degree: 2
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
max_steps: 100
save_steps: 25
