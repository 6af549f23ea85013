"""Checks that a vLLM server computes what the trainer does, before any rollout is trained on."""

import numpy as np

from loraga.adapter.merged import adapter_disabled
from loraga.errors import InputError
from loraga.job.run import Run
from loraga.objective import measure_labels
from loraga.rollout.interface import Completion, Request, Sampling
from loraga.rollout.vllm import VLLMEngine
from trainer.rl.objectives import Experience
from trainer.rl.plan import RLPlan

_PROBE_TOKENS, _MOST_NEW_TOKENS = 96, 24
# This bounds the mean difference of a token's log-probability. For SmolLM2-135M, a real server differed by 2e-5 in
# float32 and by 0.04 in bfloat16, but by 0.5 or more when it held the Instruct model. The bound is over three times
# away from both.
_SAME_MODEL = 0.15


def check_server(run: Run, plan: RLPlan, client: VLLMEngine | None) -> None:
    """Call it on every rank, while the server holds the base model. The first process asks, through its `client`."""
    layout, new_tokens = run.layout, min(plan.config.max_new_tokens, _MOST_NEW_TOKENS)
    prompts = [plan.prompts[index % len(plan.prompts)].tokens for index in range(_PROBE_TOKENS // new_tokens)]
    completions: list[Completion] = []
    with layout.all_or_raise():
        if client and layout.is_first:
            _check_temperature(client, prompts[0], plan.config.temperature)
            requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
            completions = client.sample(requests, Sampling(new_tokens, 1.0, frozenset(), plan.sampling.batch_size))
    probe = Experience(prompts, layout.gather(completions, Completion)[0], [[0.0]] * len(prompts))

    batches = run.packer.batches(probe.rows, -(-len(prompts) // plan.config.per_device_train_batch_size))
    with adapter_disabled(run.model):
        own = measure_labels(
            run.passes, probe.sample, batches, lambda hidden, batch: run.decoder.score(hidden, batch.labels)[0]
        )
    difference = float(np.abs(own - probe.engine_log_probs).mean())
    if not difference <= _SAME_MODEL:
        wanted = f"`vllm serve {plan.config.model_name_or_path}`, unquantized"
        if plan.model.quantized:
            wanted = "a model that has the same quantized values, such as the merged export of this run's init"
        raise InputError(
            f"the vLLM server at {plan.config.rollout_url} doesn't hold this run's base model: the log-probabilities "
            f"of {len(own)} tokens differ by {difference:.2f} on average. Start it with {wanted}."
        )


def _check_temperature(client: VLLMEngine, prompt: tuple[int, ...], temperature: float) -> None:
    """By default vLLM reports log-probabilities from before the temperature, which is right only if that is 1.

    With `top_k` 1, a token's probability after the sampling settings is 1, or 1/n if n logits tie, as they often do
    in 16 bits. Before those settings it is hardly ever such a number, where so little text has gone before.
    """
    (completion,) = client.sample([Request(prompt[:1], 0)], Sampling(8, 2.0, frozenset(), top_k=1))
    ties = np.exp(-np.array(completion.log_probs))
    is_processed = np.allclose(ties, ties.round(), rtol=0, atol=1e-3)
    are_logits = max(completion.log_probs) > 0
    if are_logits or (temperature != 1 and not is_processed):
        raise InputError(
            f"the vLLM server at {client.url} doesn't give log-probabilities at the sampling temperature. "
            "Start it with --logprobs-mode processed_logprobs."
        )
