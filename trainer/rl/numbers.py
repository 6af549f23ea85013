"""Finds the number that a text gives as its result, and compares two such numbers by their values."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_POWER = r"\s*\^\s*(?:\{\s*-?\d{1,3}\s*\}|-?\d{1,3}(?!\d))"
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_TERM = rf"(?:{_DIGITS}(?:[eE][-+]?\d{{1,3}}(?!\d)|\s*(?:\\times|\\cdot|×)\s*10{_POWER}|{_POWER})?|\\sqrt{_GROUP})"
# A minus sign counts unless it follows a word or a number, as in "5-3".
_NUMBER = re.compile(
    rf"(?:(?<![\w)}}])-\$?)?(?:\d*\\[dt]?frac\s*(?:{_GROUP}|\d)\s*(?:{_GROUP}|\d)|\d*\\sqrt{_GROUP}|{_TERM}(?:\s?/\s?{_TERM})?)",
    re.ASCII,
)
_BOXED = re.compile(rf"\\boxed\s*\{{((?:[^{{}}]|{_GROUP})*)\}}")
_PLAIN = re.compile(r"-?[\d.]+(?:[eE][-+]?\d+)?")
# A tower of powers could take forever to work out, so only short expressions with one small power are read.
_SAFE_POWERS = re.compile(rf"[^^!]*(?:{_POWER}[^^!]*)?")
_LONGEST = 200


def final_expression(text: str) -> str | None:
    """The first number after the last ####, as GSM8K marks its answers, or the last \\boxed one, or the last of all."""
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ",", text.replace("\u2212", "-"))
    before, mark, after = text.rpartition("####")
    if mark and (found := _NUMBER.search(after)):
        return _without_separators(found[0])
    text = before if mark else after
    if (boxed := _BOXED.findall(text)) and _value(whole := _without_separators(boxed[-1])) is not None:
        return whole
    numbers = _NUMBER.findall(boxed[-1] if boxed else "") or _NUMBER.findall(text)
    return _without_separators(numbers[-1]) if numbers else None


def are_equal(first: str, second: str) -> bool:
    """Plain numbers are compared exactly. Fractions, roots and powers are left to math-verify."""
    if _is_plain(first) and _is_plain(second):
        return Decimal(first) == Decimal(second)
    from math_verify import verify

    values = [_value(first), _value(second)]
    return first == second or (None not in values and verify(*values, float_rounding=12, timeout_seconds=None))


def _is_plain(expression: str) -> bool:
    return bool(_PLAIN.fullmatch(expression)) and expression.count(".") < 2 and any(map(str.isdigit, expression))


def _without_separators(expression: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))|\\?\$|\\?%", "", expression).strip()


@lru_cache(maxsize=4096)
def _value(expression: str) -> Any:
    """A SymPy number, or None."""
    if len(expression) > _LONGEST or not _SAFE_POWERS.fullmatch(expression):
        return None
    from math_verify import LatexExtractionConfig, parse

    latex = format(Decimal(expression), "f") if _is_plain(expression) else expression.replace("×", r"\times ")
    latex = re.sub(r"\^\s*(-?\d+)", r"^{\1}", latex)
    found = parse(f"${latex}$", [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=None)
    return found[0] if found and getattr(found[0], "is_number", False) else None
