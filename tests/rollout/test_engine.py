"""The engines against a forward pass without a cache, and their refits against densely merged weights."""

import signal
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from loraga.base.checkpoint import Checkpoint
from loraga.errors import InputError, LoRAGAError
from loraga.parallel.placement import base_tensors
from loraga.rollout.engine import LocalEngine
from loraga.rollout.interface import EngineModel, Request, Sampling
from loraga.rollout.process import ProcessEngine
from loraga.rollout.stores import KeysAndValues
from loraga.spec.names import UNFUSED, Fusion
from loraga.spec.tensors import linear_modules
from tests.support import families, ours, stock, tiny

# The last prompt starts with the whole of one before it, and the one before that with a part.
PROMPTS = [tuple(row["input_ids"][: 1 + 4 * index]) for index, row in enumerate(tiny.token_rows(4, seed=5))]
PROMPTS += [(*PROMPTS[3][:6], 7, 8), (*PROMPTS[2], 9, 10)]
REQUESTS = [Request(prompt, seed) for seed, prompt in enumerate(PROMPTS * 2)]
SAMPLING = Sampling(12, 0.7, frozenset(range(20)))


def engine_of(folder, fusion=UNFUSED):
    return LocalEngine(EngineModel(Checkpoint(folder), "float32", fusion))


def random_updates(folder, fusion=UNFUSED, seed=0):
    rng, modules = np.random.default_rng(seed), linear_modules(Checkpoint(folder).architecture, fusion)
    return {
        module: tuple(rng.normal(0, 0.15, shape).astype("float32") for shape in ((inputs, 3), (3, outputs)))
        for module, (inputs, outputs) in modules.items()
    }


def merged(folder, updates, fusion=UNFUSED):
    model = ours.load(folder, fusion=fusion)
    added = {f"{module}.weight": left @ right for module, (left, right) in updates.items()}
    for placement, weight in base_tensors(model):
        if placement.names[0] in added:
            weight.set_value(weight.numpy() + placement.take_from(added.__getitem__))
    return model


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def assert_drawn_from(model, requests, completions, *, rereads=False):
    """With `rereads`, each token gets a row of its own, because a row's length can change how all of it is rotated."""
    for request, completion in zip(requests, completions, strict=True):
        text, count = [*request.prompt, *completion.tokens[:-1]], len(completion.tokens)
        if rereads:
            lengths = range(len(request.prompt), len(text) + 1)
            logits = ours.logits(model, [{"input_ids": text[:length]} for length in lengths])[np.cumsum(lengths) - 1]
        else:
            logits = ours.logits(model, [{"input_ids": text}])[-count:]
        expected = log_softmax(logits / SAMPLING.temperature)[range(count), completion.tokens]
        np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)  # float32 sums in another order


def note_passes(engine):
    """A list that gets the token ids of each forward pass."""
    passes = []
    engine.model.llama.embed_tokens.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].tolist()))
    return passes


@pytest.mark.parametrize(
    ("name", "fused"),
    [(name, False) for name in ("llama3", "mistral", "gemma2", "gemma3", "ernie-moe", "qwen2-moe")]
    + [(name, False) for name in ("qwen3.5", "gemma4-text", "deepseek", "kimi", "mistral3")]
    + [(name, True) for name in ("qwen2", "gpt-oss", "phi4-mini")],  # Some of the last one's rows grow past 20 tokens.
)
def test_log_probabilities_are_those_of_merged_weights_without_a_cache(tmp_path, name, fused):
    folder, fusion = families.write(tmp_path, name), Fusion(fused, fused)
    engine, updates = engine_of(folder, fusion), random_updates(folder, fusion)
    engine.refit(updates)
    completions = engine.sample(REQUESTS, replace(SAMPLING, batch_size=8))
    assert_drawn_from(merged(folder, updates, fusion), REQUESTS, completions, rereads=name == "phi4-mini")
    for completion in completions:
        *body, last = completion.tokens
        assert min(body, default=20) >= 20 and (last < 20 or len(body) == 11)
    assert len({len(completion.tokens) for completion in completions}) > 2
    assert max(len(one.prompt) + len(other.tokens) for one, other in zip(REQUESTS, completions, strict=True)) > 21


def test_tokens_are_drawn_from_stock_paddlenlps_distribution(llama):
    engine, logits = engine_of(llama), stock.logits(stock.load(llama), [{"input_ids": PROMPTS[2]}])[-1]
    completions = engine.sample(
        [Request(PROMPTS[2], seed) for seed in range(4000)], Sampling(1, 0.25, frozenset(), 999)
    )
    shares = np.bincount([completion.tokens[0] for completion in completions], minlength=tiny.VOCAB) / 4000
    assert np.abs(shares - np.exp(log_softmax(logits / 0.25))).max() < 0.025 < shares.max() / 2
    assert engine.sample([Request(PROMPTS[2], 0)], Sampling(1, 0, frozenset()))[0].tokens == [logits.argmax()]


def test_batching_changes_no_completion(llama):
    engine = engine_of(llama)
    alone = [engine.sample([request], SAMPLING)[0].tokens for request in REQUESTS]
    for size in (1, 3, 64):
        assert [one.tokens for one in engine.sample(REQUESTS, replace(SAMPLING, batch_size=size))] == alone
    assert engine.sample([], SAMPLING) == []


def test_a_finished_row_is_replaced_by_a_waiting_one(llama):
    engine, ticks = engine_of(llama), []
    passes, requests = note_passes(engine), [Request((30 + seed,), seed) for seed in range(16)]
    sampling = replace(SAMPLING, stop_ids=frozenset(range(50)), batch_size=4)
    lengths = [len(one.tokens) for one in engine.sample(requests, sampling, lambda: ticks.append(len(passes)))]

    free_at = [0] * 4  # Each request takes the place that is free first, and yields a token in every round.
    for length in lengths:
        free_at[free_at.index(min(free_at))] += length
    read = np.cumsum([len(tokens) for tokens in passes])
    by_round = np.cumsum([sum(end > number for end in free_at) for number in range(max(free_at))])
    assert set(by_round) <= set(read) and read[-1] == sum(lengths)  # A round has a step, a prefill or both.
    assert max(free_at) < sum(max(lengths[start : start + 4]) for start in range(0, 16, 4))
    assert len(ticks) == 16 and ticks[0] < ticks[-1] == len(passes)


def test_what_prompts_have_in_common_is_read_once(llama):
    engine = engine_of(llama)
    passes, starts = note_passes(engine), {prompt[: end + 1] for prompt in PROMPTS for end in range(len(prompt))}
    engine.sample(REQUESTS, replace(SAMPLING, max_new_tokens=1))
    assert [len(tokens) for tokens in passes] == [len(starts)]

    passes.clear()  # The requests of a group are not neighbours in the list, and a batch holds only one group.
    engine.sample(REQUESTS, replace(SAMPLING, max_new_tokens=1, batch_size=3))
    assert passes == [list(prompt) for prompt in PROMPTS]


def test_the_cache_grows_with_its_rows_and_shrinks_when_they_end(llama, monkeypatch):
    shapes, write = [], KeysAndValues.write

    def noting(cache, heads, *tensors):
        keys, values = write(cache, heads, *tensors)
        if heads.layer == 0:
            shapes.append((keys.shape[0], keys.shape[2], keys.data_ptr()))
        return [keys, values]

    monkeypatch.setattr(KeysAndValues, "write", noting)
    completions = engine_of(llama).sample(REQUESTS, Sampling(10**6, SAMPLING.temperature, frozenset(range(7))))
    assert_drawn_from(ours.load(llama), REQUESTS, completions)
    slots, rooms, addresses = map(np.array, zip(*shapes, strict=True))
    longest = max(len(one.prompt) + len(other.tokens) for one, other in zip(REQUESTS, completions, strict=True))
    assert slots[0] == len(REQUESTS) and slots[-1] == 1 and (np.diff(slots) <= 0).all()
    assert rooms[0] < longest - 1 <= rooms.max() <= longest + max(32, longest // 4)
    assert np.count_nonzero(np.diff(addresses)) < len(shapes) / 5  # Most steps write in place.


def test_a_quantized_engine_is_refused(llama):
    with pytest.raises(InputError, match="quantized"):
        LocalEngine(EngineModel(Checkpoint(llama), "int8"))


@pytest.mark.parametrize("kind", ["local", "process"])
def test_a_refit_is_whole_or_not_at_all(llama, kind):
    held, old, new = EngineModel(Checkpoint(llama)), random_updates(llama), random_updates(llama, seed=1)
    module, requests = "llama.layers.3.self_attn.k_proj", REQUESTS[:4]
    left, right = new[module]
    with closing(LocalEngine(held) if kind == "local" else ProcessEngine(held, "cpu")) as engine:
        of_the_base = engine.sample(requests, SAMPLING)
        assert_drawn_from(ours.load(llama), requests, of_the_base)
        engine.refit(old)
        before = engine.sample(requests, SAMPLING)
        for name, pair in [
            (module, (left[:5], right)),
            (module, (left, right[:, :5])),
            (module, (left, right[:2])),
            ("llama.layers.4.self_attn.k_proj", (left, right)),
        ]:
            with pytest.raises(LoRAGAError, match=f"fit no module of the engine: {name}"):
                engine.refit(new | {name: pair})
            assert engine.sample(requests, SAMPLING) == before
        engine.refit({module: new[module]})  # The other modules lose their updates.
        assert_drawn_from(merged(llama, {module: new[module]}), requests, engine.sample(requests, SAMPLING))
        engine.refit({})
        assert engine.sample(requests, SAMPLING) == of_the_base != before

        engine.refit({name: (left * np.nan, right) for name, (left, right) in new.items()})
        with pytest.raises(LoRAGAError, match="logits are NaN or infinite"):
            engine.sample(requests, SAMPLING)
        if kind == "process":
            engine.process.send_signal(signal.SIGTERM)  # It outlives this, so that the trainer can finish its step.
            engine.refit(new)
            engine.process.send_signal(signal.SIGHUP)
            with pytest.raises(LoRAGAError, match="process was killed by SIGHUP"):
                engine.refit(new)


def test_an_engine_that_cannot_start_leaves_no_child(llama, monkeypatch):
    children, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *args, **keys: children.append(start(*args, **keys)) or children[-1]
    )
    with pytest.raises(LoRAGAError, match=r"a quantized rollout engine \(int8\)"):
        ProcessEngine(EngineModel(Checkpoint(llama), "int8"), "cpu")
    assert [child.returncode for child in children] == [-signal.SIGKILL]
