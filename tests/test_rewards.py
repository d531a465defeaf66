"""The built-in rewards, and how users' functions are called."""

import asyncio
import json
from pathlib import Path

import pytest
from helpers import rollout_of

from lightrft_like import UserError, rewards
from lightrft_like.data.types import Example, Group, Prompt
from lightrft_like.rewards import maths
from lightrft_like.rewards.loading import resolve
from lightrft_like.rewards.scorer import Scorer

VERDICTS = Path(__file__).parents[2] / "shared/data/grader_math/qwen_math_cot.jsonl"


def score(name, completion, answer=None, **columns):
    return rewards.get(name)(completions=[completion], answer=[answer], **{k: [v] for k, v in columns.items()})[0]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"So \boxed{\frac{1}{2}}.", "0.5", 1),
        (r"\boxed{3}, no: \boxed{4}", "3", 0),
        (r"\boxed{3, 4}", "4", 0),
        (r"\boxed{\{1, 2\}}", r"\{2, 1\}", 1),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\boxed{}", "0", 0),
        (r"\boxed{72}" + " and so on, 5." * 300, "72", 1),
        ("<answer>72</answer> 5", 72, 1),
        ("<answer>She sold 72 clips.</answer>", "72", 1),
        ("<answer>$18</answer>", "18", 1),
        (r"<answer>$\sqrt{4}$</answer>", "2", 1),
        ("48 + 24 = 72\n#### 1,072", "Add 5 and 6.\n#### 1072", 1),
        ("#### Step 1\nIt is 9", "9", 1),
        ("She pays $5 and then $1,200.50.", "1200.5", 1),
        ("From 10-3 we get -7", "-7", 1),
        ("It is 10-3", "-3", 0),
        (r"The result is $\frac{\pi}{2}$.", r"\pi/2", 1),
        (r"Maybe \boxed{1}.</think>It is 2.", "2", 1),
        ("1 2 3 4 5", "3", 0),
        (r"\boxed{1 or 2 or 3}", "3", 0),
        ("<answer>3 or 4</answer>", "4", 0),
        ("<answer>5 million</answer>", "5", 0),
        ("It is 1.5 million", "1 500 000", 1),
        ("It is \N{MINUS SIGN}5", "-5", 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        ("2", "['1', '2']", 1),
        ("", "3", 0),
        ([{"role": "assistant", "content": "3"}], ["5", "3.0"], 1),
        ("3", None, None),
    ],
)
def test_math(completion, answer, expected):
    assert score("math", completion, answer) == expected


@pytest.mark.full
@pytest.mark.skipif(not VERDICTS.exists(), reason="needs Qwen2.5-Math's graded answers")
def test_math_agrees_with_qwens_grader():
    rows = [json.loads(line) for line in VERDICTS.read_text().splitlines()]
    scores = maths.math([row["response"] for row in rows], [row["gt"] for row in rows])
    assert sum(ours == row["score"] for ours, row in zip(scores, rows, strict=True)) >= len(rows) - 1


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("q", "<think>a\nb</think>\nc", 1),
        ("q<think>\n", "a</think>c", 1),
        ("Use <think>x</think> y", "a</think>c", 0),
        ("q", "<think>a</think>", 0),
        ("q", "<think> </think>c", 0),
        ("q", "c<think>a</think>c", 0),
        ("q", "<think>a</think>b<think>a</think>c", 0),
    ],
)
def test_think_format(prompt, completion, expected):
    assert score("think_format", completion, rendered_prompts=prompt) == expected


def test_exact_match():
    texts = [" paris.", "hm</think>PARIS", "It is <answer>Paris</answer>", "Paris or Rome", ""]
    assert [score("exact_match", text, "Paris") for text in texts] == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("answer", ["B", "(b)", "Woman", 1, "1"])
def test_choice(answer):
    right = ["B", "(B) Woman", "woman", "The answer is B.", r"\boxed{\text{B}}", "A woman speaks", "Not (A). Answer: B"]
    right.append("The answer is B because of the pitch")
    wrong = ["A", "Man", "(A) or (B)", "a man or a woman", "", "The answer is C"]
    scores = [score("choice", text, answer, choices=["Man", "Woman", "Child"]) for text in right + wrong]
    assert scores == [1] * len(right) + [0] * len(wrong)


def test_a_reference_is_an_options_text_before_it_is_a_letter():
    with pytest.warns(UserWarning, match="text or letter"):
        assert score("choice", "(C) D", "D", choices=["G", "A#", "D", "E"]) == 1
    assert score("choice", "C", 4, choices=[2, 3, 4, 5]) == 1
    assert [score("math", text, "B", choices=["4", "7"]) for text in ("Answer: B", "7", "A")] == [1, 1, 0]
    assert score("exact_match", "180", 180.0) == 1


def scored(entries, prompt="q", **columns):
    rollouts = [rollout_of([5, 6], text="ab"), rollout_of([7], text="c")]
    scorer = Scorer(resolve(entries))
    scorer.check_columns(set(columns), "train")
    metrics = scorer.score([Group(Prompt([1]), rollouts, example=Example([], [], prompt, columns))], 3, 10)
    return rollouts, metrics


@pytest.mark.parametrize("chat", [False, True])
def test_functions_are_called_as_trl_calls_them(chat):
    seen, prompt = {}, [{"role": "user", "content": "q"}] if chat else "q"

    def reward(log_metric, log_extra, **kwargs):
        seen.update(kwargs)
        log_metric("calls", 1)
        log_extra("note", ["x", "y"])
        kwargs["completion_ids"][1].append(0)
        return [1, 2]

    rollouts, metrics = scored([reward], prompt, level=4)
    assert seen["completions"] == [[{"role": "assistant", "content": t}] if chat else t for t in ("ab", "c")]
    assert (seen["prompts"], seen["level"], seen["trainer_state"].global_step) == ([prompt] * 2, [4, 4], 2)
    assert (metrics, rollouts[1].extras, rollouts[1].ids) == ({"calls": [1]}, {"note": "y"}, [7])


def test_weights_async_functions_and_unscored_samples():
    async def length(completions):
        await asyncio.sleep(0)
        return [len(completions[0]), None]

    rollouts, _ = scored([{"name": length, "weight": 0.5}, lambda **_: [3, float("nan")]])
    assert [(r.reward, r.rewards) for r in rollouts] == [
        (4.0, {"length": 2, "lambda": 3}),
        (None, {"length": None, "lambda": None}),
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("maths", "Did you mean 'math'"),
        ("nowhere.py:f", "nowhere.py"),
        ("nowhere:f", "no module 'nowhere'"),
        ("json:nothing", "no function 'nothing'"),
        (lambda solution: [], "takes 'solution'"),
        (lambda **_: [1], "1 values for 2"),
        (lambda **_: 1.0, "a number or None per completion"),
        (lambda **_: [1, float("inf")], "infinite"),
    ],
)
def test_bad_rewards_are_named(entry, message):
    with pytest.raises(UserError, match=message):
        scored([entry])
