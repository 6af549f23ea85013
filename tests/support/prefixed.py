"""Rows that start alike, and the pass in which they share their tokens."""

from typing import NamedTuple

import numpy as np
import paddle
import pytest

from loraga.model.attention import exact_sharing
from loraga.parallel.batches import Packer
from loraga.parallel.layout import Layout
from loraga.parallel.passes import model_output
from tests.support import ours, tiny
from tests.support.commands import worst_error

_STEM, _OTHER = np.random.default_rng(7).integers(2, tiny.VOCAB, (2, 400)).tolist()


def row(prompt, answer):
    return {"input_ids": [*prompt, *answer], "labels": [-100] * len(prompt) + list(answer)}


def token_rows(count, seed):
    """`tiny.token_rows` with other prompts. Each is cut from one of two texts, which start with the same 4 tokens."""
    rows = []
    for number, plain in enumerate(tiny.token_rows(count, seed)):
        length = plain["labels"].count(-100)
        rows.append(row((_STEM if number % 3 else _STEM[:4] + _OTHER)[:length], plain["input_ids"][length:]))
    return rows


def awkward_rows(stem):
    """Every way in which two rows can overlap, after a prompt of `stem` tokens."""
    prompt, first_turn = _STEM[:stem], row(_STEM[:stem], [5, 6, 7])
    return [
        row([*prompt, 8, 9, 10], [11, 12]),
        first_turn,
        row(prompt[:3] + _OTHER[:9], _OTHER[9:14]),
        row([*prompt, 8, 9, 13, 14], [15, 16, 17]),  # It leaves the first row later than the others do.
        first_turn,
        row([*first_turn["input_ids"], 20, 21], _OTHER[:22]),  # The whole of the first turn is its prompt.
        row(prompt, [5, 6, 30]),  # It reads the same tokens as the first turn, and has another last label.
        row(prompt[:2], prompt[2:6]),  # Its labels lie within the others' prompt.
        row(prompt[:1], [31]),
        row(prompt[:3], [32, 33]),
        row(_OTHER[:1] + prompt[1:5], [34, 35]),  # Only its first token differs.
        {"input_ids": [*prompt, 8, 9, 10, 11], "labels": [-100] * 4 + prompt[4:5] + [-100] * (stem - 2) + [11]},
    ]


class Pass(NamedTuple):
    tokens: int
    loss: float
    gradients: dict


def shared_pass(decoder, rows):
    """The mean loss and its gradients, from one micro-batch as the commands pack it."""
    sharing = exact_sharing(decoder.builder.architecture, decoder.builder.options.kernels)
    (batch,) = Packer(Layout(), sharing=sharing).batches(ours.as_rows(rows), 1)
    loss = -decoder.score(model_output(decoder, batch), batch.labels)[0].mean()
    loss.backward()
    return Pass(len(batch.labels), float(loss), ours.held_gradients(decoder))


def assert_as_if_alone(found, decoder, rows):
    """Here each row has a pass of its own, in which every layer computes every token."""
    rows, total = ours.as_rows(rows), 0.0
    for one in rows:
        hidden = decoder(paddle.to_tensor(one.input_ids, "int64"), paddle.arange(one.size))
        loss = -decoder.score(hidden, paddle.to_tensor(one.labels, "int64"))[0].sum()
        loss = loss / sum(other.label_count for other in rows)
        loss.backward()
        total += float(loss)
    assert found.loss == pytest.approx(total, rel=1e-5)
    assert worst_error(found.gradients, ours.held_gradients(decoder)) < 1e-4  # float32 sums in another order
