"""Reads rows as a run would, and gives them back as text with the learned parts in ⟦ and ⟧."""

import io

import sentencepiece

from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.families import open_architecture
from loraga.job.data import RunData

TOKENS = ["<turn>", "<done>", "<think>", "</think>"]
TURNS = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ BODY }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\nOPENING{% endif %}"
)


def template(body="m.content", opening=""):
    return TURNS.replace("BODY", body).replace("OPENING", opening)


def chat(*texts, **last):
    """The user and the assistant take turns. The last message also gets the keys in `last`."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


def open_data(model, path, **keys):
    data = RunData(
        check_config({"model_name_or_path": str(model), "dataset_name_or_path": str(path)} | keys, RunConfig)
    )
    data.open(open_architecture(model))
    return data


def marked(row, tokenizer):
    ids, learned = [*row.input_ids.tolist(), int(row.labels[-1])], [False, *(row.labels >= 0).tolist(), False]
    edges = [index for index in range(1, len(learned)) if learned[index] != learned[index - 1]]
    text = tokenizer.decode(ids)
    for number, edge in reversed(list(enumerate(edges))):
        at = len(tokenizer.decode(ids[:edge]))
        text = text[:at] + "⟦⟧"[number % 2] + text[at:]
    return text


def learned_turns(rows):
    """For each run of labels, the ids before it and its own."""
    for row in map(rows.__getitem__, range(len(rows))):
        ids, is_learned = [*row.input_ids.tolist(), int(row.labels[-1])], [False, *(row.labels >= 0), False]
        edges = [index for index in range(1, len(is_learned)) if is_learned[index] != is_learned[index - 1]]
        yield from ((ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True))


def write_sentencepiece(folder, model_type="bpe", name="tokenizer.model"):
    lines = [f"Name a fruit. Plum, fig or pear number {number}.\nuser assistant" for number in range(50)]
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=written,
        vocab_size=300,
        hard_vocab_limit=False,
        model_type=model_type,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / name).write_bytes(written.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
