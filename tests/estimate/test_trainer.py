"""`LoRAGATrainer` on a stock model, in one process."""

import random
from functools import partial

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import Trainer

import loraga
from tests.support import stock, tiny
from tests.support.commands import INIT, init_factors, manifest, run, worst_error


@pytest.fixture
def rows(data):
    return tiny.read_jsonl(data / "train.jsonl")


@pytest.fixture
def model(llama):
    return stock.with_lora(stock.load(llama))


def make(model, rows, output, *, collate=stock.collate, arguments=None, **options):
    args = stock.arguments(output, **arguments or {})
    config = loraga.LoRAGAConfig(**options)
    return loraga.LoRAGATrainer(model=model, args=args, train_dataset=rows, data_collator=collate, loraga_config=config)


def traces(model):
    """Everything that an estimate could leave behind, besides values."""
    layers = [
        (len(m._forward_post_hooks), len(m._forward_pre_hooks), m.training, vars(m).get("disable_lora"))
        for m in model.sublayers()
    ]
    return layers, [(p.stop_gradient, p.grad is None) for p in model.parameters()]


@pytest.mark.parametrize(
    ("batch_size", "collate"),
    [(1, stock.collate), (5, stock.collate_fixed), (8, partial(stock.collate, length=50, left=True))],
)
def test_gives_the_commands_init_at_any_batch_size_and_padding(model, rows, settings, tmp_path, batch_size, collate):
    arguments = {"per_device_train_batch_size": batch_size, "recompute": batch_size == 5}
    trainer = make(model, rows, tmp_path / "api", collate=collate, arguments=arguments, init_samples=13)
    trainer.initialize()
    assert isinstance(trainer, Trainer) and trainer.optimizer is None
    expected = run(INIT, settings)
    assert worst_error(init_factors(tmp_path / "api"), init_factors(expected)) < 1e-3
    ours, theirs = manifest(tmp_path / "api"), manifest(expected)
    assert ours["base"]["fingerprint"] == theirs["base"]["fingerprint"] and ours["sample"] == theirs["sample"]


@pytest.mark.parametrize("keep_base", [False, True])
def test_the_first_sgd_step_follows_the_best_rank_2r_approximation(model, llama, rows, tmp_path, keep_base):
    make(model, rows, tmp_path, keep_base=keep_base).initialize()
    before, rate = stock.weights(model.model), 1e-2
    stock.loss(model, rows).backward()
    paddle.optimizer.SGD(rate, [p for p in model.parameters() if not p.stop_gradient]).step()
    after = stock.weights(model.model)
    for name, gradient in stock.dense_gradients(stock.load(llama), rows).items():
        old, new = (w[f"{name}.lora_A"].astype("float64") @ w[f"{name}.lora_B"] for w in (before, after))
        u, values, vt = np.linalg.svd(gradient)
        scaling, squared_scale = 8 / 4**0.5, gradient.shape[1] ** 0.5 / 64
        expected = -rate * scaling**2 * squared_scale * (u[:, :8] * values[:8]) @ vt[:8]
        # The second-order term and the SVD's convergence each leave under 1%.
        assert np.linalg.norm(scaling * (new - old) - expected) < 0.02 * np.linalg.norm(expected), name


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_loss_is_unchanged_in_eval_and_train_mode(llama, rows, tmp_path, dropout):
    model = stock.with_lora(stock.load(llama), lora_dropout=dropout)
    before = float(stock.loss(model, rows))
    init = make(model, rows, tmp_path).initialize()
    assert np.array_equal(
        stock.weights(model.model)["llama.layers.1.mlp.up_proj.lora_B"],
        init.factors["llama.layers.1.mlp.up_proj.lora_B"],
    )
    for mode in (model.eval, model.train):
        mode()
        assert float(stock.loss(model, rows)) == pytest.approx(before, rel=1e-6)


def test_leaves_nothing_behind(model, rows, tmp_path):
    def noisy_collate(batch):
        random.random(), np.random.rand(), paddle.rand([1])
        batch[0]["scribble"] = True
        return stock.collate(batch)

    def draws():
        return random.random(), np.random.rand(), float(paddle.rand([1]))

    model.train()
    make(model, rows, tmp_path)  # every Trainer reseeds the generators
    expected = draws()
    trainer = make(model, rows, tmp_path, collate=noisy_collate)
    before = traces(model), dict(vars(trainer.args))
    trainer.initialize()
    assert (traces(model), vars(trainer.args)) == before and draws() == expected
    assert not any("scribble" in row for row in rows)


def add_unused_layer(model, rows):
    model.model.spare_proj = paddle.nn.Linear(64, 64)
    return stock.with_lora(model.model, target_modules=["spare_proj"]), rows


def mask_every_label(model, rows):
    return model, [row | {"labels": [-100] * len(row["labels"])} for row in rows]


def poison(model, rows):
    model.model.llama.layers[2].mlp.register_forward_post_hook(lambda layer, inputs, output: output * float("nan"))
    return model, rows


def crash(model, rows):
    model.model.llama.layers[2].mlp.register_forward_post_hook(lambda *unused: 1 / 0)
    return model, rows


def silence_a_layer(model, rows):
    model.model.llama.layers[1].mlp.down_proj.weight.set_value(np.zeros((176, 64), "float32"))
    return model, rows


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (add_unused_layer, loraga.InputError, "no gradient reached spare_proj"),
        (mask_every_label, loraga.InputError, "every label .* is masked"),
        (lambda model, rows: (model, []), loraga.InputError, "empty"),
        (poison, loraga.LoRAGAError, "NaN or infinite in llama.layers.0.self_attn.q_proj"),
        (silence_a_layer, loraga.InputError, "llama.layers.1.mlp.gate_proj.* is zero"),
        (crash, ZeroDivisionError, "division"),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(model, rows, tmp_path, spoil, error, message):
    model, rows = spoil(model, rows)
    before, values = traces(model), stock.weights(model)
    with pytest.raises(error, match=message):
        make(model, rows, tmp_path).initialize()
    assert traces(model) == before and worst_error(stock.weights(model), values) == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("lora", "options", "message"),
    [
        ({}, {"estimator": "sketch", "sketch_width": 7}, "loraga_sketch_width must be at least 8"),
        ({"target_modules": ["nothing"]}, {}, "matches nothing"),
        ({"pissa": True}, {}, "pissa"),
        ({"use_mora": True}, {}, "use_mora"),
        ({"lora_dropout": 0.1}, {"keep_base": False}, "lora_dropout needs loraga_keep_base"),
        ({}, {"direction": "up"}, "direction is 'up'"),
    ],
)
def test_refusals(llama, rows, tmp_path, lora, options, message):
    with pytest.raises(loraga.InputError, match=message):
        make(stock.with_lora(stock.load(llama), **lora), rows, tmp_path, **options).initialize()


def test_a_stored_init_is_applied_once_and_only_where_it_fits(model, llama, rows, tmp_path):
    make(model, rows, tmp_path).initialize()
    values, written = stock.weights(model), (tmp_path / "init" / "manifest.json").stat().st_mtime_ns
    restarted = stock.with_lora(stock.load(llama))
    for again in (model, restarted):
        make(again, rows, tmp_path).initialize()
        loraga.apply_init(again, tmp_path / "init")
        assert worst_error(stock.weights(again), values) == 0
    assert (tmp_path / "init" / "manifest.json").stat().st_mtime_ns == written

    with pytest.raises(loraga.InputError, match="loraga_stable_gamma was 64.0 and is now 16.0"):
        make(stock.with_lora(stock.load(llama)), rows, tmp_path, stable_gamma=16).initialize()
    with pytest.raises(loraga.InputError, match="already has another init"):
        make(model, rows, tmp_path / "second", stable_gamma=16).initialize()
    with pytest.raises(loraga.InputError, match="other weights"):
        loraga.apply_init(stock.with_lora(stock.load(tiny.write_model(tmp_path / "other", seed=5))), tmp_path / "init")


@pytest.mark.parametrize(("scale", "overflows"), [(2.0**15, False), (2.0**130, True)])
def test_the_loss_scale_is_removed_and_an_overflow_is_retried(model, llama, rows, tmp_path, capsys, scale, overflows):
    """Float16's path, in float32, where it takes a far larger scale to overflow."""
    trainer = make(model, rows, tmp_path / "scaled", arguments={"scale_loss": scale}, method="lora_one")
    trainer.do_grad_scaling = True
    trainer.initialize()
    assert ("overflowed" in capsys.readouterr().out) == overflows
    make(stock.with_lora(stock.load(llama)), rows, tmp_path / "plain", method="lora_one").initialize()
    assert worst_error(init_factors(tmp_path / "scaled"), init_factors(tmp_path / "plain")) < 1e-3
    values = [
        manifest(tmp_path / name)["modules"]["llama.layers.0.mlp.up_proj"]["singular_values"][:4]
        for name in ("scaled", "plain")
    ]
    np.testing.assert_allclose(*values, rtol=1e-4)


def test_16_bit_activations_accumulate_in_float32():
    from loraga.estimate.accumulate import Tap
    from loraga.estimate.gradients import ExactGradient, TestMatrices, ThinSums
    from loraga.parallel.layout import Layout
    from loraga.parallel.placement import Placement, Target

    weight = Placement("w", (2, 2))
    tap = Tap(
        Target("w", None, weight),
        ExactGradient(ThinSums(weight, Layout()), TestMatrices(0), "float32", offload=False),
    )
    one = paddle.ones([1, 2]).astype("bfloat16")
    for _ in range(300):  # a bfloat16 sum stops growing at 256
        tap._add(one, one, None)
    assert tap.collector.state[0].tolist() == [[[300, 300], [300, 300]]]
