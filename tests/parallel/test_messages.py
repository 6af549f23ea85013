"""What ranks send each other, and what a stranger could read or send."""

import json
import math
import pickle
import socket
import struct

import numpy as np
import pytest

from loraga.compat.mailbox import Mailbox
from loraga.parallel.encoding import decode, encode
from loraga.parallel.placement import Placement
from loraga.rollout.interface import Completion


def test_values_arrive_as_they_were_sent():
    value = {"a": (1, [2.5, None, math.inf], "\udc80 é"), 3: Completion([4], [-0.1]), ("dict", 1): {}}
    assert decode(encode(value), [Completion]) == value
    placement = decode(encode(Placement("w", (4, 2), 0, np.array([1, 3]))), [Placement])
    assert placement.shape == (4, 2) and placement.take(np.arange(8).reshape(4, 2)).tolist() == [[2, 3], [6, 7]]


@pytest.mark.parametrize(
    "message", [pickle.dumps([1]), encode(Completion([4], [-0.1])), b'{"ndarray": ["|O", [1], "AAAAAAAAAAA="]}']
)
def test_only_the_named_classes_are_built(message):
    with pytest.raises(ValueError):
        decode(message, [Placement])


class Store(dict):
    set = dict.__setitem__


def test_with_a_secret_the_store_holds_no_token(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("known to the ranks\n")
    monkeypatch.setenv("LORAGA_SECRET_FILE", str(tmp_path / "secret"))
    store = Store()
    first, second = (Mailbox(store, "127.0.0.1", rank) for rank in (0, 1))
    host, port, token = json.loads(store["loraga/mailbox/1"])
    assert token is None
    with socket.create_connection((host, port)) as stranger:
        stranger.sendall(bytes(32) + struct.pack("<qqqq", 0, 0, 5, 6) + b"forged")
        first.send(1, 5, b"real")
        assert second.receive(0, 5) == b"real"
