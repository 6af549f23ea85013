"""PaddleNLP's own LoRA-GA at rank 8, as its run_finetune.py calls it.

paddlenlp_side.py MODEL ROWS OUTPUT
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.peft.lora.loraga_utils import LoRAGATrainer, loraga_svd_reinit
from paddlenlp.trainer import TrainingArguments
from paddlenlp.transformers import AutoModelForCausalLM
from safetensors.numpy import save_file


def main(folder: str, rows_file: str, output: str) -> None:
    paddle.Tensor.cuda = lambda tensor, *unused: tensor  # it calls .cuda() on any device
    rows = [json.loads(line) for line in Path(rows_file).read_text().splitlines()]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    args = TrainingArguments(output_dir=output, device="cpu", per_device_train_batch_size=1, report_to="none")

    def collate(batch: list[Any]) -> dict[str, np.ndarray]:
        (row,) = batch  # a row at a time, so that no time goes to padding
        return {"input_ids": np.array([row["input_ids"][:-1]]), "labels": np.array([row["labels"][1:]])}

    def summed(outputs: Any, labels: paddle.Tensor) -> paddle.Tensor:
        """Weighs every label alike, so that all the tools estimate the same gradient."""
        return paddle.nn.functional.cross_entropy(outputs[0], labels, reduction="sum")

    trainer = LoRAGATrainer(
        len(rows), False, model=model, args=args, train_dataset=rows, data_collator=collate, criterion=summed
    )
    gradients = trainer.estimate_gradient(model)
    config = LoRAConfig(target_modules=[".*_proj"], r=8, lora_alpha=16, rslora=True, loraga=True, dtype="float32")
    lora_model = LoRAModel(model, config)
    loraga_svd_reinit(lora_model, gradients, 64, args)
    factors = {name: np.ascontiguousarray(t.numpy()) for name, t in lora_model.get_trainable_state_dict().items()}
    save_file(factors, Path(output, "factors.safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
