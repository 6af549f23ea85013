"""What the benchmarks against PEFT run in the peers' environment, which `make test-peers` creates.

torch_runs.py train MODEL JOB OUTPUT    standard LoRA with PEFT, in a plain loop. OUTPUT also gets each step's seconds.
torch_runs.py full MODEL JOB            trains all weights in that loop, and prints what they have learned and forgotten
torch_runs.py dpo MODEL JOB OUTPUT      the same adapter with TRL's DPOTrainer
torch_runs.py loss MODEL JOB ADAPTER    prints an adapter's mean loss on the job's rows
torch_runs.py generate MODEL JOB        prints the seconds of one `generate` call, and its tokens
"""

import copy
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

Rows = list[dict[str, list[int]]]
LORA = {"r": 8, "lora_alpha": 16, "use_rslora": True, "target_modules": "all-linear"}


def padded(rows: list[list[int]], value: int, side: str = "right") -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value, padding_side=side)


def label_count(rows: Rows) -> int:
    return sum(label != -100 for row in rows for label in row["labels"])


def summed_loss(model: Any, rows: Rows) -> torch.Tensor:
    """Padding on the right needs no mask in a causal model, which lets torch use its quickest attention."""
    ids, labels = padded([row["input_ids"] for row in rows], 0), padded([row["labels"] for row in rows], -100)
    return model(input_ids=ids, labels=labels, use_cache=False).loss * label_count(rows)


@torch.no_grad()
def mean_loss(model: Any, rows: Rows) -> float:
    return sum(float(summed_loss(model, rows[i : i + 16])) for i in range(0, len(rows), 16)) / label_count(rows)


def train(model: Any, job: dict[str, Any], output: str) -> None:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(**LORA | job.get("lora", {})))
    seconds = take_steps(model, job)
    model.save_pretrained(output)
    Path(output, "seconds.json").write_text(json.dumps(seconds))


def full(model: Any, job: dict[str, Any]) -> None:
    start = copy.deepcopy(model)
    take_steps(model, job)
    drift = 0.0
    with torch.no_grad():
        for row in job["unseen"]:
            old, new = (one(torch.tensor([row["input_ids"][:-1]])).logits[0].log_softmax(-1) for one in (start, model))
            drift += float((old.exp() * (old - new)).sum())
    scores = {"loss": mean_loss(model, job["held_out"]), "unseen_drift": drift / label_count(job["unseen"])}
    print(json.dumps(scores | {"unseen_rise": mean_loss(model, job["unseen"]) - mean_loss(start, job["unseen"])}))


def take_steps(model: Any, job: dict[str, Any]) -> list[float]:
    """Returns each step's seconds."""
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(factors, job["rate"], betas=(job["beta1"], 0.999), weight_decay=0)
    schedule = get_linear_schedule_with_warmup(optimizer, job["warmup_steps"], len(job["steps"]))
    seconds = []
    for rows in job["steps"]:
        start = time.perf_counter()
        for micro_batch in [rows] if job["padded"] else [[row] for row in rows]:
            (summed_loss(model, micro_batch) / label_count(rows)).backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return seconds


def dpo(model: Any, job: dict[str, Any], output: str) -> None:
    sys.path.append(str(Path(sys.prefix, "trl")))
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    fixed = {"use_cpu": True, "bf16": False, "num_train_epochs": 1, "save_strategy": "no", "report_to": "none"}
    args, tokenizer = DPOConfig(output, **fixed, **job["options"]), AutoTokenizer.from_pretrained(model.name_or_path)
    inputs = {"train_dataset": Dataset.from_list(job["pairs"]), "processing_class": tokenizer}
    trainer = DPOTrainer(model, args=args, peft_config=LoraConfig(**LORA), **inputs)
    trainer.train()
    trainer.save_model(output)


def loss(model: Any, job: dict[str, Any], adapter: str) -> None:
    from peft import PeftModel

    print(mean_loss(PeftModel.from_pretrained(model, adapter).merge_and_unload(), job["rows"]))


def generate(model: Any, job: dict[str, Any]) -> None:
    ids, mask = padded(job["prompts"], 0, "left"), padded([[1] * len(prompt) for prompt in job["prompts"]], 0, "left")
    start = time.perf_counter()
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=job["new_tokens"], do_sample=False)
    print(json.dumps({"seconds": time.perf_counter() - start, "tokens": tokens[:, ids.shape[1] :].tolist()}))


if __name__ == "__main__":
    task, folder, job_file, *rest = sys.argv[1:]
    tasks: dict[str, Any] = {"train": train, "full": full, "dpo": dpo, "loss": loss, "generate": generate}
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # Otherwise a random model's fast decays could slow it down.
    given = json.loads(Path(job_file).read_text())
    loading = {"dtype": given.get("dtype", "float32"), **given.get("loading", {})}
    tasks[task](AutoModelForCausalLM.from_pretrained(folder, **loading), given, *rest)
