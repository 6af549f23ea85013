"""Rewards that a tiny random model earns now and then."""

import math


def letters(*, prompt, completion, answer):
    return sum(character.isascii() and character.isalpha() for character in completion) / 4


def constant(*, prompt, completion, answer):
    return 0.1


def failing(*, prompt, completion, answer):
    """The answer says how to fail."""
    if answer == "raise":
        raise KeyError("a planted fault")
    return {"nan": math.nan, "none": None, "text": "1"}.get(answer, len(completion))
