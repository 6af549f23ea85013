"""Stock PaddleNLP and dense autograd, as references. None of the package's code is used here."""

import json

import numpy as np
import paddle
import paddlenlp.transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import TrainingArguments
from safetensors.numpy import load_file

from loraga import seeding

PADDED = 40


def load(folder, **settings):
    """PaddleNLP's own model with the weights of a Hugging Face folder."""
    values = json.loads((folder / "config.json").read_text())
    model_class = getattr(paddlenlp.transformers, values["architectures"][0])
    del values["torch_dtype"]
    model = model_class(model_class.config_class(**values | settings | {"dtype": "float32"}))
    weights = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    for name, parameter in model.state_dict().items():
        if name != "lm_head.weight" or not values["tie_word_embeddings"]:
            weight = weights[name.replace(values["model_type"] + ".", "model.")].astype("float32")
            parameter.set_value(np.ascontiguousarray(weight if "embed_tokens" in name else weight.T))
    model.eval()
    return model


def with_lora(base, **options):
    defaults = {"target_modules": [".*_proj"], "r": 4, "lora_alpha": 8, "rslora": True, "dtype": "float32"}
    return LoRAModel(base, LoRAConfig(**defaults | options))


def arguments(output, **options):
    defaults = {"device": "cpu", "report_to": "none", "disable_tqdm": True, "per_device_train_batch_size": 4}
    return TrainingArguments(output_dir=str(output), **defaults | options)


def collate(rows, length=None, left=False):
    """Padded rows with shifted labels."""
    length = length or max(len(row["input_ids"]) for row in rows)

    def padded(values, fill):
        padding = [fill] * (length - len(values))
        return padding + values if left else values + padding

    return {
        "input_ids": np.array([padded(row["input_ids"], 0) for row in rows]),
        "attention_mask": np.array([padded([True] * len(row["input_ids"]), False) for row in rows]),
        "labels": np.array([padded([*row["labels"][1:], -100], -100) for row in rows]),
    }


def collate_fixed(rows):
    return collate(rows, PADDED)


def logits(model, rows):
    """[tokens, vocab], each row run alone."""
    with paddle.no_grad():
        return np.concatenate([row_logits(model, row).numpy() for row in rows])


def row_logits(model, row):
    output = model(input_ids=paddle.to_tensor([row["input_ids"]]))
    return (output if isinstance(output, paddle.Tensor) else output[0])[0]


def own_text(model, count, length, purpose):
    """The rows that our decoder samples, from the same draws and with a whole forward pass for each token."""
    generators = [seeding.generator(0, purpose, number) for number in range(count)]
    return [sampled(model, [int(own.integers(model.config.vocab_size))], length, own) for own in generators]


def sampled(model, prompt, length, generator, end=None):
    answer = []
    while len(answer) < length and end not in answer:
        odds = np.exp(logits(model, [{"input_ids": prompt + answer}])[-1])
        answer.append(int((odds / generator.standard_exponential(len(odds), np.float32)).argmax()))
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def loss(model, rows):
    """The mean over all labels, each row run alone."""
    total = sum(
        paddle.nn.functional.cross_entropy(
            row_logits(model, row)[:-1], paddle.to_tensor(row["labels"][1:]), reduction="sum"
        )
        for row in rows
    )
    return total / sum(label != -100 for row in rows for label in row["labels"][1:])


def dense_gradients(model, rows):
    loss(model, rows).backward()
    return {
        name.removesuffix(".weight"): weight.grad.numpy().astype("float64")
        for name, weight in model.state_dict().items()
        if name.endswith("_proj.weight")
    }


def weights(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
