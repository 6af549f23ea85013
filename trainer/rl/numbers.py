"""Finds the number that a text gives as its result, and compares two such numbers by their values."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_EXPONENT = r"[eE][-+]?\d{1,3}(?!\d)"
_POWER = r"\s*\^\s*(?:\{\s*-?\d{1,3}\s*\}|-?\d{1,3}(?!\d))"
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_TERM = rf"{_DIGITS}(?:{_EXPONENT}|\s*(?:\\times|\\cdot|×)\s*10{_POWER}|{_POWER})?"
_LATEX = rf"\d*\\[dt]?frac\s*(?:{_GROUP}|\d)\s*(?:{_GROUP}|\d)|\d*\\sqrt{_GROUP}|\d*\\pi\b"
# A minus sign counts unless it follows a word or a number, as in "5-3".
_NUMBER = re.compile(rf"(?:(?<![\w)}}])-\$?)?(?:{_LATEX}|(?<![\d.,])\d+ \d+/\d+|{_TERM}(?:\s?/\s?{_TERM})?)", re.ASCII)
_BOXED = re.compile(rf"\\boxed\s*\{{((?:[^{{}}]|{_GROUP})*)\}}")
_LAST_FORMULA = re.compile(r"(?:\$([^$]+)\$|\\[(\[]((?:(?!\\[(\[]).)+)\\[)\]])[^\d$]*\Z", re.DOTALL)
_DECORATION = re.compile(
    rf"\\?[$%]|\^\{{?\\circ\}}?|(?<=[\d}}\s])\\(?:text|mathrm|mbox){_GROUP}|\\left|\\right|\\[,! ]"
)
_PLAIN = re.compile(rf"-?(?:\d+\.?\d*|\.\d+)(?:{_EXPONENT})?")
# A tower of powers or a huge binomial takes forever to work out. So only short arithmetic with one power is read.
_ARITHMETIC = r"(?:[-+*/×(){}\[\].\d\s]|\\(?:[dt]?frac|sqrt|pi|times|cdot)(?![a-z]))"
_IS_SAFE = re.compile(rf"(?=.{{1,200}}\Z){_ARITHMETIC}+(?:{_POWER}{_ARITHMETIC}*)?", re.DOTALL)


def final_expression(text: str) -> str | None:
    """What follows the last ####, as GSM8K marks its answers, or the last \\boxed{}, or else the last number."""
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ",", text.replace("\u2212", "-"))
    before, mark, after = text.rpartition("####")
    if mark and (found := _NUMBER.search(after)):
        return _formula(after.strip().partition("\n")[0]) or _cleaned(found[0])
    text = before if mark else after
    if boxed := _BOXED.findall(text):
        inside = _cleaned(boxed[-1])
        if _IS_SAFE.fullmatch(inside) or _formula(inside):
            return inside
        text = inside if _NUMBER.search(inside) else text
    last = _LAST_FORMULA.search(text[-400:])
    numbers = _NUMBER.findall(text)
    return _formula(last[1] or last[2] if last else text) or (_cleaned(numbers[-1]) if numbers else None)


def _formula(text: str) -> str | None:
    """All of `text`, if it is a formula without words."""
    text = _cleaned(text)
    has_words = re.search(r"[^\W\d]{2}", re.sub(r"\\[a-zA-Z]+", " ", text))
    return text if re.search(r"[\\^]", text) and re.search(r"\d|\\pi", text) and not has_words else None


def _cleaned(expression: str) -> str:
    """Without a left-hand side, units and thousands separators."""
    bare = _DECORATION.sub("", expression.rpartition("=")[2])
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", bare).strip().removesuffix(".")


def are_equal(first: str, second: str) -> bool:
    """Plain numbers are compared exactly, arithmetic by math-verify, and other formulas by their spelling."""
    if _PLAIN.fullmatch(first) and _PLAIN.fullmatch(second):
        return Decimal(first) == Decimal(second)
    if None in (values := [_value(first), _value(second)]):
        return "".join(first.split()) == "".join(second.split())
    from math_verify import verify

    return verify(*values, float_rounding=12, timeout_seconds=None)


@lru_cache(maxsize=4096)
def _value(expression: str) -> Any:
    """A SymPy number, or None."""
    latex = format(Decimal(expression), "f") if _PLAIN.fullmatch(expression) else expression.replace("×", r"\times ")
    if not _IS_SAFE.fullmatch(latex):
        return None
    from math_verify import LatexExtractionConfig, parse

    # Its timeouts are signals, which would make a reward depend on the machine's load. It warns that they are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    latex = re.sub(r"(\d+) (\d+)/(\d+)", r"(\1+\2/\3)", re.sub(r"\^\s*(-?\d+)", r"^{\1}", latex))
    found = parse(f"${latex}$", [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=None)
    return found[0] if found and getattr(found[0], "is_number", False) else None
