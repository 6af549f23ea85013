"""Lets the weights in training answer held-out rows, for `eval_with_do_generation` and `do_predict`."""

from collections.abc import Callable, Sequence
from typing import Any

from loraga import console
from loraga.data.tokens.stored import Prompts
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.job.run import Run, holds_engine, local_engine, refit
from loraga.rewards import final_part
from loraga.rollout.answers import Answer, Tally, answer_all
from loraga.rollout.interface import Completion, Request, Sampling


def generate(run: Run, prompts: Prompts) -> tuple[list[Answer], dict[str, float]]:
    """The greedy answers and their scores. Call it on every rank.

    The first process of each data replica holds the whole model meanwhile, and answers its share.
    """
    plan, layout = run.plan, run.layout
    with layout.all_or_raise():
        engine = local_engine(run) if holds_engine(layout) else None
    refit(run, engine)

    def sample(requests: Sequence[Request], sampling: Sampling, tick: Callable[[], Any]) -> list[Completion]:
        places = range(layout.replica, len(requests), layout.replicas) if engine else range(0)
        with layout.all_or_raise():
            own = engine.sample([requests[place] for place in places], sampling, tick) if engine else []
        done = dict(pair for part in layout.gather(list(zip(places, own, strict=True)), Completion) for pair in part)
        return [done[place] for place in range(len(requests))]

    config, tokenizer, tally = plan.config, plan.encoder.tokenizer, Tally()
    sampling = Sampling(config.max_new_tokens, 0.0, plan.stop_ids, config.per_device_eval_batch_size)
    stream = answer_all(
        prompts, sample, sampling, tokenizer, config.seed, engines=layout.replicas, hide_progress=config.disable_tqdm
    )
    answers = list(tally.counting(stream))
    console.warn(*tally.warnings(config.max_new_tokens))
    scores = {"generated_call_match": tally.right_calls / tally.calls} if tally.calls else {}
    if tally.scored:
        scores |= {"generated_exact_match": tally.right / tally.scored} | _overlaps(answers, tokenizer)
    return answers, scores


def _overlaps(answers: list[Answer], tokenizer: Tokenizer) -> dict[str, float]:
    """PaddleNLP's ROUGE and BLEU. They count the model's tokens, so they need no spaces between words."""
    from paddlenlp.metrics import BLEU, Rouge1, Rouge2, RougeL

    texts = [(answer["prediction"] or "", answer["answer"]) for answer in answers if "answer" in answer]
    predicted, wanted = ([tokenizer.encode(final_part(text)) for text in side] for side in zip(*texts, strict=True))
    scores = {}
    for name, metric in (("rouge1", Rouge1()), ("rouge2", Rouge2())):
        shared, total = metric.compute(predicted, wanted)
        scores[name] = shared / (total or 1)
    longest, bleu = RougeL(), BLEU(n_size=4)
    for prediction, answer in zip(predicted, wanted, strict=True):
        if answer:
            longest.add_inst(prediction, [answer])
            bleu.add_inst(prediction, [answer])
    is_empty = not any(prediction and answer for prediction, answer in zip(predicted, wanted, strict=True))
    return scores | {"rougel": 0.0 if is_empty else float(longest.score()), "bleu4": 0.0 if is_empty else bleu.score()}
