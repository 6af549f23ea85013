"""The engines against a forward pass without a cache, and their refits."""

import signal
from contextlib import closing

import numpy as np
import paddle
import pytest

from loraga.errors import InputError, LoRAGAError
from loraga.families import open_architecture
from loraga.rollout.engine import LocalEngine
from loraga.rollout.interface import EngineModel, Request, Sampling
from loraga.rollout.process import ProcessEngine
from loraga.spec.fusion import Fusion
from tests.support import families, ours, stock, tiny

PROMPTS = [tuple(row["input_ids"][: 1 + 4 * index]) for index, row in enumerate(tiny.token_rows(4, seed=5))]
REQUESTS = [Request(prompt, seed) for seed, prompt in enumerate(PROMPTS * 3)]
SAMPLING = Sampling(12, 0.7, frozenset(range(20)))


def weights_of(folder, **fusions):
    return [(name, tensor.clone()) for name, tensor in ours.load(folder, **fusions).state_dict().items()]


def fitted(folder, fused=False):
    engine = LocalEngine(EngineModel(open_architecture(folder), "float32", Fusion(fused, fused)))
    engine.refit(weights_of(folder, fusion=Fusion(fused, fused)))
    return engine


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("name", "fused"),
    [(name, False) for name in ("llama3", "mistral", "gemma2", "gemma3", "ernie-moe", "qwen2-moe")]
    + [(name, True) for name in ("qwen2", "gpt-oss", "phi4-mini")],  # Some of the last one's rows grow past 20 tokens.
)
def test_log_probabilities_are_those_of_a_pass_without_a_cache(tmp_path, name, fused):
    folder = families.write(tmp_path, name)
    completions, model = fitted(folder, fused).sample(REQUESTS, SAMPLING), ours.load(folder)
    for request, completion in zip(REQUESTS, completions, strict=True):
        starts = [[*request.prompt, *completion.tokens[:length]] for length in range(len(completion.tokens))]
        logits = ours.logits(model, [{"input_ids": start} for start in starts])
        expected = log_softmax(logits[np.cumsum(list(map(len, starts))) - 1] / 0.7)
        np.testing.assert_allclose(completion.log_probs, expected[range(len(expected)), completion.tokens], atol=1e-4)
        *body, last = completion.tokens
        assert min(body, default=20) >= 20 and (last < 20 or len(body) == 11)
    assert len({len(completion.tokens) for completion in completions}) > 2


def test_tokens_are_drawn_from_stock_paddlenlps_distribution(llama):
    engine, logits = fitted(llama), stock.logits(stock.load(llama), [{"input_ids": PROMPTS[2]}])[-1]
    completions = engine.sample(
        [Request(PROMPTS[2], seed) for seed in range(4000)], Sampling(1, 0.25, frozenset(), 999)
    )
    shares = np.bincount([completion.tokens[0] for completion in completions], minlength=tiny.VOCAB) / 4000
    assert np.abs(shares - np.exp(log_softmax(logits / 0.25))).max() < 0.025 < shares.max() / 2
    assert engine.sample([Request(PROMPTS[2], 0)], Sampling(1, 0, frozenset()))[0].tokens == [logits.argmax()]


def test_batching_changes_no_completion(llama):
    engine = fitted(llama)
    alone = engine.sample(REQUESTS, Sampling(12, 0.7, SAMPLING.stop_ids, batch_size=1))
    assert [completion.tokens for completion in engine.sample(REQUESTS, SAMPLING)] == [one.tokens for one in alone]


def test_a_quantized_engine_is_refused(llama):
    with pytest.raises(InputError, match="quantized"):
        LocalEngine(EngineModel(open_architecture(llama), "int8"))


@pytest.mark.parametrize("kind", ["local", "process"])
def test_a_refit_is_whole_or_not_at_all(llama, tmp_path, kind):
    other = tiny.write_model(tmp_path, seed=1)
    held, new = EngineModel(open_architecture(llama)), weights_of(other)

    def breaking():
        yield from new[:-1]
        raise LoRAGAError("the stream broke")

    with closing(LocalEngine(held) if kind == "local" else ProcessEngine(held, "cpu")) as engine:
        with pytest.raises(LoRAGAError, match="refit it first"):
            engine.sample(REQUESTS, SAMPLING)
        engine.refit(weights_of(llama))
        before = fitted(llama).sample(REQUESTS, SAMPLING)
        name, tensor = new[5]
        for stream, cause in [
            (new[:5] + new[6:], f"lacked {name}"),
            (new[:6] + new[5:], f"{name} twice"),
            ([*new, ("llama.layers.0.self_attn.q_proj.lora_A", tensor)], "lora_A, which the engine lacks"),
            ([*new[:5], (name, tensor[:3]), *new[6:]], rf"{name} as .*\[3"),
            ([*new[:5], (name, paddle.zeros(tensor.shape, "int8")), *new[6:]], "int8"),
            (breaking(), "the stream broke"),
        ]:
            with pytest.raises(LoRAGAError, match=cause):
                engine.refit(stream)
            assert engine.sample(REQUESTS, SAMPLING) == before
        engine.refit(new)
        assert engine.sample(REQUESTS, SAMPLING) == fitted(other).sample(REQUESTS, SAMPLING) != before
        if kind == "process":
            engine.process.send_signal(signal.SIGTERM)  # It outlives this, so that the trainer can finish its step.
            engine.refit(new)
            engine.process.send_signal(signal.SIGHUP)
            with pytest.raises(LoRAGAError, match="process was killed by SIGHUP"):
                engine.refit(new)
