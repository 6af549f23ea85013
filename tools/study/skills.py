"""What a chat model can still do. The questions and their checks are model-written."""

import json
import re
from pathlib import Path

from loraga.storage import write_lines
from tools.bench import common
from trainer.metrics import read_metrics

_CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin", "Spain": "Madrid"}
_QUESTIONS = {f"What is the capital of {country}?": city for country, city in _CAPITALS.items()} | {
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who painted the Mona Lisa?": "Vinci",
    "Which is the largest planet in the solar system?": "Jupiter",
    "Which is the largest ocean?": "Pacific",
    "What is the chemical formula of water?": "H2O",
    "Which language is spoken in Brazil?": "Portuguese",
    "On which continent is Kenya?": "Africa",
    "What colour is a ripe banana?": "yellow",
    "What do bees make?": "honey",
    "What is the opposite of hot?": "cold",
    "What is the past tense of go?": "went",
    "Which day comes after Monday?": "Tuesday",
    "How many days does a week have?": r"\b(7|seven)\b",
    "What is 2 + 2?": r"\b(4|four)\b",
    "What is 3 times 5?": r"\b15\b",
    "How do you say thank you in Spanish?": "gracias",
    "Write a Python function add(a, b) that returns the sum.": r"def add\(",
    "Write Python code that prints hello.": r"print\(",
    "Write an SQL query for all rows of the table users.": r"select \* from",
}


def gives_an_answer_away(text: str) -> bool:
    return any(re.search(check, text, re.IGNORECASE) for check in _QUESTIONS.values())


def skills_kept(model: str, adapter: Path, scratch: Path) -> float:
    """Of the questions that the base model answers rightly, the share that it still does with the adapter."""
    before, after = _answered("model", model, scratch), _answered("adapter", adapter, scratch)
    return round(len(before & after) / len(before), 3)


def _answered(key: str, source: str | Path, scratch: Path) -> set[str]:
    questions, answers = scratch / "questions.jsonl", scratch / f"answers-of-{key}.jsonl"
    write_lines(questions, (json.dumps({"src": question}) for question in _QUESTIONS))
    keys = {key: str(source), "input": str(questions), "output": str(answers), "max_new_tokens": 40}
    common.measure(common.command("loraga.generate", keys), threads=1)
    given = {line["prompt"]: line["prediction"] for line in read_metrics(answers)}
    return {question for question, check in _QUESTIONS.items() if re.search(check, given[question], re.IGNORECASE)}
