"""A program that uses every public name of format version 1's release. It must keep working as it stands.

Usage: script.py MODEL ROWS OUTPUT. It writes what it computed to OUTPUT/results.npz.
"""

import json
import sys
from pathlib import Path

import loraga

loraga.setup_distributed()

import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddlenlp.trainer import Trainer  # noqa: E402

from tests.support import stock  # noqa: E402


def main(folder, rows_file, output):
    rows = [json.loads(line) for line in rows_file.read_text().splitlines()]
    model = stock.with_lora(stock.load(folder), r=2)
    args = stock.arguments(output, max_steps=2, save_steps=2, learning_rate=1e-3)
    common = {"model": model, "args": args, "train_dataset": rows, "data_collator": stock.collate}
    config = loraga.LoRAGAConfig(
        method="lora_ga",
        init_samples=8,
        init_iters=None,
        init_path=None,
        stable_gamma=None,
        direction="ArB2r",
        scale="stable",
        estimator="exact",
        sketch_width=None,
        gradient_offload=False,
        keep_base="auto",
    )
    assert config.stable_gamma == 64

    trainer = loraga.LoRAGATrainer(**common, loraga_config=config)
    init = trainer.initialize()
    assert isinstance(trainer, Trainer) and isinstance(init, loraga.Init)
    assert init.path == output / "init" and init.manifest["format_version"] >= 1
    results = {f"init/{name}": np.array(factor) for name, factor in init.factors.items()}

    Trainer(**common).train()
    model.eval()
    loraga.save_adapter(model, init, output / "adapter", overwrite=False)
    results["logits"] = stock.logits(model, rows[:1])[:, :16]
    with loraga.adapter_disabled(model):
        results["base logits"] = stock.logits(model, rows[:1])[:, :16]
    for naming in ("paddlenlp", "huggingface"):
        for name, tensor in loraga.merged_weights(model, naming=naming, dtype="float32"):
            assert isinstance(tensor, paddle.Tensor)
            results[f"{naming}/{name}"] = tensor.numpy().ravel()[:32]

    fresh = stock.with_lora(stock.load(folder), r=2)
    assert loraga.apply_init(fresh, output / "init", keep_base=True).manifest == init.manifest
    results["start logits"] = stock.logits(fresh, rows[:1])[:, :16]

    try:
        loraga.save_adapter(model, init, output / "adapter")
    except loraga.InputError as error:
        assert isinstance(error, loraga.LoRAGAError) and isinstance(error, ValueError)
    else:
        raise AssertionError("an adapter was replaced without overwrite")
    np.savez_compressed(output / "results.npz", **results)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
