import sys

import pytest

import loraga
from loraga.data.tokens.stored import Prompt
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
        (r"<think>Say \boxed{3}. No.</think>There are 8.", "8", 1),
        (r"<think>Say \boxed{3}. No.</think>There are 8.", "3", 0),
        ("<think>2 and 6 make 8</think>Who knows?", "8", 0),
        ("<think>2 and 6 make 8", "8", 0),
        (
            "<|channel|>analysis<|message|>3?<|end|><|start|>assistant<|channel|>final<|message|>8",
            "<think>1</think>8",
            1,
        ),
        ("#### Part 2: halve it\n16/2=8\nThat is 8", "8", 1),
        ("#### 1. Halve it\nThat is 8", "1", 0),
        ("#### 72 clips", "72", 1),
        (r"\boxed{36\text{ m}^3}", "36", 1),
        ("The area is 36 m^2.", "36", 1),
        (r"\boxed{8}, I mean \boxed{}", "8", 0),
        ("(7, 3)", "(2, 3)", 0),
        ("so $(2,3)$.", "(2, 3)", 1),
        (r"\boxed{[2,5)}", "[2,5]", 0),
        (r"\boxed{1+5i}", "3+5i", 0),
        (r"\boxed{y^2+1}", "1+y^2", 1),
        (r"\boxed{\text{May}}", r"In 3 months it is \boxed{\text{May}}.", 1),
        (r"\boxed{\text{June}}", r"In 3 months it is \boxed{\text{May}}.", 0),
        ("**42**", "42", 1),
        ("42!", "42", 1),
        ("答案是42", "42", 1),
        ("1.2.3e5", "1", 0),
        ("The point is **(1, 4)**.", "(1, 4)", 1),
        ("The point is (9, 4).", "4", 0),
        ("a lot (1,000)", "1000", 1),
        ("It is 3:4", "1:4", 0),
        ("It is 2π", "2", 0),
        ("It is √8", r"2\sqrt{2}", 1),
        ("It is 8+6i", "6", 0),
        ("#### 1. **Add**\nIt is 7", "7", 1),
        ("#### ✅ Final answer\n7", "7", 1),
        ("#### 2.1 Compute\nIt is 7", "7", 1),
        ("#### \\frac{1}{2}\nNext: 3", "0.5", 1),
        ("25°C", "25", 1),
        ("A) 42", "42", 1),
        (r"\boxed{18 dollars}", "18", 1),
        ("9.8 m/s^2", "9.8", 1),
        ("It is 10 m s^-1", "10", 1),
        (r"\boxed{2 x}", "2", 0),
    ],
)
def test_final_number(completion, answer, expected):
    assert score("final_number", completion, answer) == expected


def test_exact_match_ignores_only_reasoning_and_surrounding_space():
    assert [score("exact_match", text, " a b") for text in ("a b\n", "A b", "a  b")] == [1, 0, 0]
    texts = ("<think>\nc\n</think>\n\na b", "c</think>a b", "<think>a b")
    assert [loraga.rewards.exact_match(prompt="q", completion=text, answer="a b") for text in texts] == [1, 1, 0]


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
