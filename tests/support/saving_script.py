"""Trains from LoRA-GA with a stock Trainer, saves in every stock way and resumes. Takes a JSON list of settings."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import loraga

loraga.setup_distributed()

import numpy as np  # noqa: E402
import paddle  # noqa: E402
import paddle.distributed as dist  # noqa: E402
from paddlenlp.peft import LoRAModel  # noqa: E402
from paddlenlp.trainer.unified_checkpoint import unified_checkpoint  # noqa: E402

from tests.support import stock, tiny, user_script  # noqa: E402


def started(model, data, output, layout, dropout, keep_base, **options):
    args, base = user_script.build_base(model, output, layout, weight_decay=0.5, learning_rate=1e-2, **options)
    lora_model = stock.with_lora(base, lora_dropout=dropout)
    rows = tiny.read_jsonl(Path(data))
    common = {"model": lora_model, "args": args, "train_dataset": rows, "data_collator": stock.collate_fixed}
    config = loraga.LoRAGAConfig(init_samples=4, keep_base=keep_base)
    return loraga.LoRAGATrainer(**common, loraga_config=config).initialize(), user_script.InOrder(**common)


def merged(lora_model):
    """This rank's weights after PaddleNLP's own merge."""
    lora_model.merge()
    return {name: weight for name, weight in stock.weights(lora_model.model).items() if "lora_" not in name}


def main(model, data, output, layout, reloads, dropout=0.0, keep_base="auto", from_peers=False, **options):
    """`reloads` are the saves that stock PaddleNLP must load in this same layout."""
    with paddle.utils.unique_name.guard():  # A restarted script builds its layers anew.
        init, trainer = started(model, data, output, layout, dropout, keep_base, **options)
        trainer.train()
    trainer.save_model(f"{output}/model")
    trainer.model.save_pretrained(f"{output}/pretrained")
    loraga.save_adapter(trainer.model, init, f"{output}/adapter")
    trained = merged(trainer.model)
    for name in reloads:
        _, base = user_script.build_base(model, output, layout, **options)
        for key, weight in merged(LoRAModel.from_pretrained(base, f"{output}/{name}")).items():
            np.testing.assert_allclose(weight, trained[key], atol=1e-5, err_msg=f"{name}: {key}")

    with paddle.utils.unique_name.guard():
        init, trainer = started(model, data, output, layout, dropout, keep_base, save_strategy="no", **options)
        is_local = mock.patch.object(unified_checkpoint, "check_unified_checkpoint", return_value=not from_peers)
        with is_local:  # Otherwise PaddleNLP acts as it does on hosts that each have only some of the files.
            trainer.train(resume_from_checkpoint=f"{output}/checkpoint-2")
    loraga.save_adapter(trainer.model, init, f"{output}/resumed")
    dist.barrier()


if __name__ == "__main__":
    os.environ.setdefault("PADDLE_RANK_IN_NODE", os.environ["PADDLE_TRAINER_ID"])
    for job in json.loads(sys.argv[1]):
        main(**job)
