"""Text that is not a task's: that on which forgetting is measured, and that which a baseline mixes into its data."""

import json
import random
from pathlib import Path
from typing import Any

from filelock import FileLock

from loraga.base.hub import locate
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.storage import write_lines
from tools.bench import common
from tools.study.skills import gives_an_answer_away
from trainer.metrics import read_metrics

_CHATS, _QUESTIONS = 16, 8
_MIXED_ROWS, _MIXED_TOKENS = 400, 24


def write_unseen(task: str, data: Path, folder: Path) -> Path:
    """Everyday questions with their answers and, unless they are the task, word problems. No run trains on either."""
    texts = list(map(_text_of, _chats(data)[0]))
    if task != "gsm8k":
        texts += [row["question"] for row in read_metrics(data / "gsm8k" / "test.jsonl")[:_QUESTIONS]]
    return _written(folder / "unseen.jsonl", [{"text": text} for text in texts])


def write_other_chats(data: Path, folder: Path) -> Path:
    """Chats to mix into a task. They are not the unseen ones, and teach no answer that the check of skills asks for."""
    return _written(folder / "chats.jsonl", [row for row in _chats(data)[1] if not gives_an_answer_away(_text_of(row))])


def _chats(data: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Those that stay unseen, and the others."""
    chats = read_metrics(data / "messages" / "conversations.jsonl")
    unseen = random.Random(0).sample(chats, _CHATS)
    return unseen, [row for row in chats if row not in unseen]


def _text_of(chat: dict[str, Any]) -> str:
    return "\n".join(turn["content"] for turn in chat["messages"])


def general_rows(model: str, folder: Path) -> Path:
    """What the model writes after random tokens. The rows come tokenized, so that they get no end token."""
    path, tokenizer = folder / f"general-{Path(model).name}.jsonl", Tokenizer(locate(model))
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            openings = [tokenizer.decode([token]) for token in random.Random(0).sample(range(1000, 2**15), _MIXED_ROWS)]
            prompts = _written(path.with_name(f"openings-{path.name}"), [{"src": text} for text in openings])
            keys = {"model": model, "input": str(prompts), "output": str(path.with_name(f"written-{path.name}"))}
            keys |= {"chat_template": "none", "temperature": "1", "max_new_tokens": str(_MIXED_TOKENS)}
            common.measure(common.command("loraga.generate", keys), threads=1)
            answers = [line for line in read_metrics(Path(keys["output"])) if line["prediction"]]
            rows = [tokenizer.encode(line["prompt"] + line["prediction"]) for line in answers]
            _written(path, [{"input_ids": ids, "labels": ids} for ids in rows])
    return path


def _written(path: Path, rows: list[dict[str, Any]]) -> Path:
    write_lines(path, map(json.dumps, rows))
    return path
