"""How the decoder calls the fused kernels, with their stand-ins on CPU in float32, where any slip shows."""

import numpy as np
import paddle
import pytest

from loraga.families import open_architecture
from loraga.model.fused import KERNELS
from loraga.model.fused_check import check_kernels
from loraga.model.kernels import gated
from loraga.rollout.decoding import Decoding
from loraga.rollout.interface import Request, Sampling
from tests.accelerator.simulator import fused_kernels
from tests.support import families, ours, prefixed, tiny
from tests.support.commands import worst_error

ROWS = [*tiny.token_rows(3, seed=4), tiny.long_row(), *tiny.token_rows(2, seed=5)]


@pytest.fixture
def stand_ins(monkeypatch):
    for name, stand_in in fused_kernels.operators([paddle.float32]).items():
        monkeypatch.setattr(paddle._C_ops, name, stand_in)
    get_flags = fused_kernels.with_flash_flags(paddle.get_flags)
    monkeypatch.setattr(paddle, "get_flags", get_flags)
    monkeypatch.setattr(paddle.base.framework, "get_flags", get_flags)


def usable(folder):
    verdicts = check_kernels(open_architecture(folder), "float32", "float32")
    return frozenset(kernel for kernel, verdict in verdicts.items() if verdict.is_usable)


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("mistral", set()),
        ("qwen3", set()),
        ("ernie", set()),
        ("gemma3", {"swiglu"}),
        ("gpt-oss", {"swiglu"}),
        ("phi4-mini", {"rotary"}),
        ("gemma2", {"attention", "rotary", "swiglu"}),
        ("gemma4", {"swiglu"}),
        ("deepseek", set()),
        ("glm-lite", set()),
        ("mistral3", set()),
        ("smollm3", set()),
    ],
)
def test_the_fused_decoder_has_the_plain_ones_logits_and_gradients(stand_ins, tmp_path, name, plain):
    folder = families.write(tmp_path, name)
    assert usable(folder) == KERNELS - plain
    fused, expected = ours.load(folder, kernels=KERNELS - plain), ours.load(folder)
    np.testing.assert_allclose(ours.logits(fused, ROWS), ours.logits(expected, ROWS), atol=1e-4)
    assert worst_error(ours.gradients(fused, ROWS), ours.gradients(expected, ROWS)) < 1e-4


@pytest.mark.parametrize(
    ("name", "window"), [("llama", None), ("phi4-mini", None), ("gpt-oss", 20), ("gemma3", 20), ("mistral", 7)]
)
def test_rows_that_share_a_prefix_take_one_call_of_the_kernel(stand_ins, tmp_path, monkeypatch, name, window):
    """Only the rows that fit in the window can share, and 20 tokens is the length of some."""
    folder, rows = families.write(tmp_path, name, sliding_window=window), prefixed.awkward_rows(17)
    decoder, calls, kernel = ours.load(folder, kernels=usable(folder)), [], paddle._C_ops.flashmask_attention
    monkeypatch.setattr(paddle._C_ops, kernel.__name__, lambda *args: calls.append(name) or kernel(*args))
    found = prefixed.shared_pass(decoder, rows)
    assert len(calls) == len(decoder.builder.architecture.layers)
    assert found.tokens < sum(len(row["input_ids"]) - 1 for row in rows)
    prefixed.assert_as_if_alone(found, ours.load(folder), rows)


@pytest.mark.parametrize("name", ["mistral", "gpt-oss", "mistral3", "phi4-mini", "deepseek"])
def test_generation_with_the_fused_kernels_gives_the_plain_tokens(stand_ins, tmp_path, monkeypatch, name):
    """The prompts share their start, and some outgrow a window."""
    folder, calls, kernel = families.write(tmp_path, name), [], paddle._C_ops.flashmask_attention
    requests = [Request(tuple(range(5, 5 + length)), seed=length) for length in (2, 4, 17)]
    decoders = ours.load(folder, kernels=usable(folder)), ours.load(folder)
    monkeypatch.setattr(paddle._C_ops, kernel.__name__, lambda *args: calls.append(name) or kernel(*args))
    with paddle.no_grad():
        found, expected = (Decoding(x, requests, Sampling(3, 1.0, frozenset())).run(list, int) for x in decoders)
    assert len(calls) == (0 if name == "deepseek" else len(decoders[0].builder.architecture.layers))
    for one, other in zip(found, expected, strict=True):
        assert one.tokens == other.tokens and one.log_probs == pytest.approx(other.log_probs, abs=1e-4)


def test_only_the_layers_whose_heads_are_too_wide_for_the_kernel_are_plain(stand_ins, tmp_path, monkeypatch):
    folder, sizes, kernel = (
        families.write(tmp_path, "gemma4", global_head_dim=512),
        [],
        paddle._C_ops.flashmask_attention,
    )
    monkeypatch.setattr(paddle._C_ops, kernel.__name__, lambda q, *rest: sizes.append(q.shape[-1]) or kernel(q, *rest))
    assert "attention" in usable(folder)
    found = ours.logits(ours.load(folder, kernels=usable(folder)), ROWS[:3])
    np.testing.assert_allclose(found, ours.logits(ours.load(folder), ROWS[:3]), atol=1e-3)
    assert set(sizes) == {16}


def test_a_kernel_that_is_wrong_or_missing_is_not_used(stand_ins, llama, monkeypatch):
    rotate = fused_kernels.fused_rotary_position_embedding
    monkeypatch.setattr(paddle._C_ops, rotate.__name__, lambda *args: rotate(*args[:6], not args[6], *args[7:]))
    monkeypatch.delattr(paddle._C_ops, "rms_norm")
    assert usable(llama) == {"attention", "swiglu"}


def test_the_plain_swiglu_keeps_its_slope_in_bfloat16(monkeypatch):
    """The CPU has no 16-bit activation, so this one rounds the float32 result as a GPU's does."""
    for name in ("silu", "sigmoid"):
        wide = getattr(paddle.nn.functional, name)
        monkeypatch.setattr(paddle.nn.functional, name, lambda x, f=wide: f(x.astype("float32")).astype(x.dtype))
    gate = paddle.to_tensor([3.0, 9.0, 40.0, 300.0]).astype("bfloat16")
    gate.stop_gradient = False
    gated(gate, paddle.ones([4], "bfloat16"), "silu", frozenset()).backward()
    exact = np.array([3.0, 9.0, 40.0, 300.0])
    sigmoid = 1 / (1 + np.exp(-exact))
    np.testing.assert_allclose(gate.grad.astype("float32"), sigmoid * (1 + exact * (1 - sigmoid)), rtol=2**-7)
