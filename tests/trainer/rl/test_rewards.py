import sys

import pytest

from loraga.data.prompts import Prompt
from loraga.errors import InputError
from trainer.rl.rewards import Reward


def score(name, completion, answer):
    return Reward(name)(Prompt((1,), "the question", answer, "rows.jsonl, line 3"), completion)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("so 3 + 4 = 7.", "Add them: <<3+4=7>>7\n#### 7", 1),
        ("7, or rather 8", "#### 7", 0),
        ("It costs $1,250.00", "#### 1250", 1),
        ("1250", "#### 1,250", 1),
        ("the list 1,2,3", "3", 1),
        ("#### 12\nQuestion 2: ...", "12", 1),
        ("it is -5", "-5", 1),
        ("it is \u22125", "5", 0),
        ("10-5", "5", 1),
        ("about .5", "0.50", 1),
        ("12345678901234567891", "12345678901234567890", 0),
        ("no idea", "0", 0),
        ("3/2", "1/2", 0),
        ("2", "1/2", 0),
        ("<think>3</think>so 2/4.", "0.5", 1),
        ("0.333333", "1/3", 0),
        ("1{,}000", "1000", 1),
        (r"\boxed{-\dfrac{1}{2}} of 3 pies", "-0.5", 1),
        (r"\boxed{x = 4}", r"\frac82", 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        (r"\boxed{\frac{\pi}{2}}", "2", 0),
        (r"\boxed{50\%}", "50", 1),
        (r"2.5 \times 10^{3}", "2500", 1),
        ("2.5e3", "2500", 1),
        ("2^10", "1024", 1),
        ("1/0", "0", 0),
        (r"\boxed{2\pi}", r"2\pi", 1),
        (r"\boxed{2}", r"2\pi", 0),
        (r"so it is $\sqrt{2} + 1$.", r"1+\sqrt{2}", 1),
        (r"\boxed{\sqrt{2}}", r"1+\sqrt{2}", 0),
        (r"\boxed{\ln 2}", r"\ln 2", 1),
        (r"\boxed{\ln 2}", "2", 0),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{\$1,200 \text{ each}}", "1200", 1),
        ("from $3 to $5", "5", 1),
        ("2 1/2", "1 1/2", 0),
        ("2 1/2", "2.5", 1),
        (r"\boxed{1e99999999999999999999}", "1/2", 0),
        (r"\boxed{\binom{1000000000}{500000000}}", "1", 0),
        (r"\boxed{9^{9^{9^{9}}}}", "1", 0),
        ("9" * 5000 + "/3", "3", 0),
    ],
)
def test_final_number(completion, answer, expected):
    assert score("final_number", completion, answer) == expected


def test_exact_match_ignores_only_surrounding_space():
    assert [score("exact_match", text, " a b") for text in ("a b\n", "A b", "a  b")] == [1, 0, 0]


@pytest.mark.parametrize("name", ["my_reward:parts", "my_reward.parts", "my_reward.py:parts"])
def test_the_users_function_is_found_in_the_working_folder(tmp_path, monkeypatch, name):
    (tmp_path / "my_reward.py").write_text(
        "def parts(prompt, completion, answer):\n    return len(prompt) * 100 + len(completion) * 10 + len(answer)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_reward", raising=False)
    assert score(name, "ab", "c") == 1221


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("exact", "must be exact_match"),
        ("no_such:f", "No module named"),
        ("no.py:f", "no.py"),
        ("os:sep", "no function"),
    ],
)
def test_a_reward_that_is_not_there(name, cause):
    with pytest.raises(InputError, match=cause):
        Reward(name)
