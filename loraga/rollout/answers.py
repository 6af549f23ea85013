"""Answers a whole data file, writes the answers out and scores them."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loraga import console, seeding
from loraga.data.tokens.stored import Prompt, Prompts
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.rewards import exact_match, makes_same_calls
from loraga.rollout.interface import Completion, Request, Sampling
from loraga.storage import write_lines

_BATCHES_SORTED = 8  # The rows of this many batches are sorted by length, so that the KV cache has little unused room.

# It has "prompt", "prediction" and "stopped", and "answer" and "exact_match" if the row has an answer. A turn that
# calls tools also has "call_match". The answers to a row's earlier such turns are under "earlier_calls".
Answer = dict[str, Any]


def answer_all(
    prompts: Prompts,
    sample: Callable[[Sequence[Request], Sampling, Callable[[], Any]], list[Completion]],
    sampling: Sampling,
    tokenizer: Tokenizer,
    seed: int,
    *,
    engines: int = 1,
    hide_progress: bool = False,
) -> Iterator[Answer]:
    """An answer for each row, in order. A prompt without tokens gets the prediction None.

    `sample` calls its last argument for each request that ends, and may divide the requests among several `engines`.
    """
    size = sampling.batch_size * engines * _BATCHES_SORTED
    earlier: list[Answer] = []
    with console.progress("Answering", len(prompts), "row", hidden=hide_progress) as bar:
        for start in range(0, len(prompts), size):
            part = {index: prompts[index] for index in range(start, min(start + size, len(prompts)))}
            answerable = [index for index in part if part[index].tokens]
            answerable.sort(key=lambda index: len(part[index].tokens))
            requests = [Request(part[index].tokens, _seed_of_row(seed, index)) for index in answerable]
            completions = dict(zip(answerable, sample(requests, sampling, bar.update), strict=True))
            bar.update(start + len(part) - bar.n)  # This adds the rows that other engines answered.
            for index, prompt in part.items():
                tokens = completions[index].tokens if index in completions else []
                answer = _scored(prompt, tokens, tokenizer, sampling.stop_ids)
                if prompt.turn is not None:  # It is an earlier turn of the row that comes next.
                    earlier.append({"turn": prompt.turn} | answer)
                    continue
                if earlier:
                    answer["earlier_calls"], earlier = earlier, []
                yield answer


def _seed_of_row(seed: int, index: int) -> int:
    return int(seeding.generator(seed, "answer", index).integers(2**63))


def _scored(prompt: Prompt, tokens: list[int], tokenizer: Tokenizer, stop_ids: frozenset[int]) -> Answer:
    text = tokenizer.decode_answer(tokens, stop_ids) if tokens else None
    answer: Answer = {"prompt": prompt.text, "prediction": text, "stopped": not stop_ids.isdisjoint(tokens)}
    if prompt.answer is not None:
        answer["answer"] = prompt.answer
        answer["exact_match"] = text is not None and bool(exact_match(completion=text, answer=prompt.answer))
        if prompt.calls:
            answer["call_match"] = makes_same_calls(text or "", prompt.calls)
    return answer


def write_answers(path: Path, answers: Iterable[Answer]) -> None:
    write_lines(path, (json.dumps(answer, ensure_ascii=False) for answer in answers))


@dataclass
class Tally:
    rows: int = 0
    scored: int = 0
    right: int = 0
    unfinished: int = 0
    calls: int = 0  # These count the turns that call tools.
    right_calls: int = 0

    def counting(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        for answer in answers:
            self.rows += 1
            self.scored += "answer" in answer
            self.right += answer.get("exact_match", False)
            self.unfinished += answer["prediction"] is not None and not answer["stopped"]
            for turn in (*answer.get("earlier_calls", []), answer):
                self.calls += "call_match" in turn
                self.right_calls += turn.get("call_match", False)
            yield answer

    def warnings(self, max_new_tokens: int) -> list[str]:
        cut = f"{self.unfinished} of {self.rows} predictions were cut off at max_new_tokens {max_new_tokens}"
        return [cut] if self.unfinished else []
