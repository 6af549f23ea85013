"""The README's script: LoRAGATrainer, then a stock Trainer. Takes a JSON object of settings."""

import json
import sys
from pathlib import Path

import loraga

loraga.setup_distributed()

import paddle  # noqa: E402
from paddlenlp.trainer import Trainer  # noqa: E402
from paddlenlp.transformers import AutoConfig, LlamaForCausalLM, LlamaForCausalLMPipe  # noqa: E402

from tests.support import stock, tiny  # noqa: E402


class InOrder(Trainer):
    """The stock sampler shuffles differently in one process and in several."""

    def _get_train_sampler(self):
        args = self.args
        return paddle.io.DistributedBatchSampler(
            self.train_dataset, args.per_device_train_batch_size, args.dataset_world_size, args.dataset_rank
        )


def build_base(model, output, layout, fused=False, **options):
    steps = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-3, "gradient_accumulation_steps": 2}
    args = stock.arguments(output, **steps | {"per_device_train_batch_size": 2} | layout | options)
    config = AutoConfig.from_pretrained(model)
    config.fuse_attention_qkv = config.fuse_attention_ffn = fused
    config.tensor_parallel_degree = max(args.tensor_parallel_degree, 1)
    config.tensor_parallel_rank = args.tensor_parallel_rank
    config.sequence_parallel, config.seq_length = args.sequence_parallel, stock.PADDED
    model_class = LlamaForCausalLMPipe if args.pipeline_parallel_degree > 1 else LlamaForCausalLM
    return args, model_class.from_pretrained(model, config=config)


def build(model, output, layout, **options):
    args, base = build_base(model, output, layout, **options)
    return args, stock.with_lora(base)


def main(model, data, output, layout, resume=None, **options):
    args, lora_model = build(model, output, layout, **options)
    common = {
        "model": lora_model,
        "args": args,
        "train_dataset": tiny.read_jsonl(Path(data)),
        "data_collator": stock.collate_fixed,
    }
    init = loraga.LoRAGATrainer(**common, loraga_config=loraga.LoRAGAConfig(init_samples=13)).initialize()
    InOrder(**common).train(resume_from_checkpoint=resume)
    loraga.save_adapter(lora_model, init, Path(output, "resumed" if resume else "adapter"))
    return lora_model


def fail(model, data, output, layout):
    """A NaN on the last rank only. Every rank must get the error and keep its weights."""
    args, lora_model = build(model, output, layout)
    if args.process_index == args.world_size - 1:
        mlp = next(layer for layer in lora_model.sublayers() if "MLP" in type(layer).__name__)
        mlp.register_forward_post_hook(lambda layer, inputs, output: output * float("nan"))
    before = stock.weights(lora_model.model)
    rows = tiny.read_jsonl(Path(data))
    try:
        loraga.LoRAGATrainer(model=lora_model, args=args, train_dataset=rows, data_collator=stock.collate).initialize()
    except loraga.LoRAGAError as error:
        unchanged = all((value == before[name]).all() for name, value in stock.weights(lora_model.model).items())
        Path(output, f"error-{args.process_index}.json").write_text(json.dumps([str(error), bool(unchanged)]))


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    (fail if job.pop("fail", False) else main)(**job)
