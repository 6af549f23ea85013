"""`LoRAGATrainer` with classifiers, criteria and models that return their own loss, against dense autograd."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import Trainer
from paddlenlp.transformers import ErnieConfig, ErnieForTokenClassification, LlamaForCausalLM

import loraga
from tests.support import classifiers, stock, tiny
from tests.support.commands import export_status, init_factors, launch, worst_error


def assert_is_the_svd_of(init, model, loss):
    loss.backward()
    assert init.manifest["loss"] == pytest.approx(float(loss), rel=1e-5)
    for name, module in init.manifest["modules"].items():
        left, values, _ = np.linalg.svd(model.state_dict()[f"{name}.weight"].grad.numpy())
        np.testing.assert_allclose(module["singular_values"][:4], values[:4], rtol=1e-3, err_msg=name)
        basis = np.linalg.qr(init.factors[f"{name}.lora_A"])[0]
        assert np.sum((basis.T @ left[:, : len(values)] * values) ** 2) > 0.995 * np.sum(values[:4] ** 2), name


def class_logits(model):
    return paddle.concat([stock.row_logits(model, row)[None] for row in classifiers.ROWS])


@pytest.mark.parametrize("kind", ["ernie", "qwen2"])
def test_a_sequence_classifier_is_initialized_trained_and_saved_with_its_head(tmp_path, capsys, kind):
    init, parts = classifiers.initialize(kind, tmp_path)
    model, (reference, _) = parts["model"], classifiers.build(kind)
    before, labels = class_logits(reference), paddle.to_tensor([row["labels"] for row in classifiers.ROWS])
    np.testing.assert_allclose(class_logits(model).numpy(), before.numpy(), atol=1e-4)
    assert_is_the_svd_of(init, reference, F.cross_entropy(before, labels))
    assert init.manifest["sample"]["label_tokens"] == len(classifiers.ROWS)

    Trainer(**parts).train()
    model.eval()
    loraga.save_adapter(model, init, tmp_path / "adapter")
    loaded = LoRAModel.from_pretrained(classifiers.build(kind, head_seed=5)[0], str(tmp_path / "adapter"))
    assert np.abs((class_logits(model) - before).numpy()).max() > 1e-2
    np.testing.assert_allclose(class_logits(loaded).numpy(), class_logits(model).numpy(), atol=1e-4)
    assert export_status(tmp_path / "adapter", "peft", tmp_path / "peft") == 2
    assert "Load it with LoRAModel" in capsys.readouterr().err


def test_a_classifiers_stored_init_is_reused_only_for_the_same_labels(tmp_path, monkeypatch):
    classifiers.initialize("ernie", tmp_path)
    written = (tmp_path / "init" / "manifest.json").stat().st_mtime_ns
    classifiers.initialize("ernie", tmp_path)
    assert (tmp_path / "init" / "manifest.json").stat().st_mtime_ns == written
    monkeypatch.setattr(classifiers, "ROWS", [row | {"labels": 0} for row in classifiers.ROWS])
    with pytest.raises(loraga.InputError, match="sampled tokens differ"):
        classifiers.initialize("ernie", tmp_path)


@pytest.mark.wide
def test_replicas_with_heads_of_their_own_give_the_first_ones_init(tmp_path):
    code, output = launch(2, classifiers.__file__, tmp_path / "two", logs=tmp_path / "logs")
    assert code == 0, output[-6000:]
    classifiers.initialize("ernie", tmp_path / "one")
    assert worst_error(init_factors(tmp_path / "two"), init_factors(tmp_path / "one")) < 1e-3


def squared_loss(logits, labels):
    """A mean over the labels that is not the cross-entropy."""
    kept = labels != -100
    return F.cross_entropy(logits[kept], labels[kept], reduction="none").square().mean()


def logits_of(model, input_ids):
    return LlamaForCausalLM.forward(model, input_ids)[0]


class WithOwnLoss(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        return {"loss": squared_loss(logits_of(self, input_ids), labels)}


class WithoutLabels(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask):
        return logits_of(self, input_ids)


class IgnoresLabels(LlamaForCausalLM):
    def forward(self, input_ids, **unused):
        return logits_of(self, input_ids)


class ComputesLoss(loraga.LoRAGATrainer):
    def compute_loss(self, model, inputs):
        return squared_loss(model(input_ids=inputs["input_ids"])[0], inputs["labels"])


@pytest.mark.parametrize(
    ("model_class", "trainer_class", "options", "is_squared"),
    [
        (WithOwnLoss, loraga.LoRAGATrainer, {}, True),
        (LlamaForCausalLM, loraga.LoRAGATrainer, {"criterion": lambda out, labels: squared_loss(out[0], labels)}, True),
        (LlamaForCausalLM, ComputesLoss, {}, True),
        (WithoutLabels, loraga.LoRAGATrainer, {}, False),
        (IgnoresLabels, loraga.LoRAGATrainer, {}, False),
    ],
)
def test_batches_are_weighted_by_their_labels(llama, data, tmp_path, model_class, trainer_class, options, is_squared):
    rows, base, reference = tiny.read_jsonl(data / "train.jsonl"), stock.load(llama), stock.load(llama)
    base.__class__ = model_class
    parts = {"args": stock.arguments(tmp_path), "train_dataset": rows, "data_collator": stock.collate}
    init = trainer_class(model=stock.with_lora(base), **parts, **options).initialize()
    whole = {key: paddle.to_tensor(value) for key, value in stock.collate(rows).items()}
    squared = squared_loss(logits_of(reference, whole["input_ids"]), whole["labels"])
    assert_is_the_svd_of(init, reference, squared if is_squared else stock.loss(reference, rows))


def test_a_criterion_put_into_a_stock_language_model_is_used(llama, data, tmp_path):
    class Squared(paddle.nn.Layer):
        def forward(self, logits, labels):
            return squared_loss(logits, labels)

    rows, base, reference = tiny.read_jsonl(data / "train.jsonl"), stock.load(llama), stock.load(llama)
    base.criterion = Squared()
    parts = {"args": stock.arguments(tmp_path), "train_dataset": rows, "data_collator": stock.collate}
    init = loraga.LoRAGATrainer(model=stock.with_lora(base), **parts).initialize()
    whole = {key: paddle.to_tensor(value) for key, value in stock.collate(rows).items()}
    assert_is_the_svd_of(init, reference, squared_loss(logits_of(reference, whole["input_ids"]), whole["labels"]))


def test_a_token_classifier_gets_the_mean_over_its_labels(tmp_path):
    def build():
        paddle.seed(0)
        config = ErnieConfig(**classifiers.SIZES, num_attention_heads=4, num_labels=3, initializer_range=0.2)
        model = ErnieForTokenClassification(config)
        model.eval()
        return model

    def collate(rows):
        batch = classifiers.collate(rows)
        return batch | {"labels": np.where(batch["attention_mask"], batch["input_ids"] % 3, -100)}

    parts = {"args": stock.arguments(tmp_path), "train_dataset": classifiers.ROWS, "data_collator": collate}
    init = loraga.LoRAGATrainer(model=stock.with_lora(build()), **parts).initialize()
    reference, whole = build(), {key: paddle.to_tensor(value) for key, value in collate(classifiers.ROWS).items()}
    labels = whole.pop("labels")
    assert_is_the_svd_of(init, reference, F.cross_entropy(reference(**whole)[labels >= 0], labels[labels >= 0]))


def test_a_model_without_a_loss_is_refused(tmp_path):
    def without_labels(rows):
        return {"input_ids": classifiers.collate(rows)["input_ids"]}

    base, options = classifiers.build("ernie")
    parts = {"args": stock.arguments(tmp_path), "train_dataset": classifiers.ROWS, "data_collator": without_labels}
    with pytest.raises(loraga.InputError, match="returned no scalar loss"):
        loraga.LoRAGATrainer(model=stock.with_lora(base, **options), **parts).initialize()
