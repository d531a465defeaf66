"""The built-in graders: what counts as an answer, how keys are read, and the bounds on their time.

The responses here are model-written and model-labelled.
"""

# ruff: noqa: RUF001

import random
import signal
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest

from lightrft_like import UserError
from lightrft_like.rewards import get, grading
from lightrft_like.rewards.matching import symbolic

COLOURS = ["red", "green", "blue", "dark red"]
NUMBERS = ["4", "2", "0", "6"]


def score(name, completion, answer=None, **columns):
    return get(name)(completions=[completion], answer=[answer], **{key: [cell] for key, cell in columns.items()})[0]


@pytest.mark.parametrize(("name", "key"), [("math", "41"), ("choice", "C"), ("exact_match", "Lima"), ("verdict", "2")])
def test_only_a_finished_answer_counts(name, key):
    boxed = f"\\boxed{{{key}}}"
    for grader in {name, "accuracy"}:
        for finished in (f"<think>Hm.</think>{boxed}", f"Not \\boxed{{1}}.</think>\n\n{boxed}", f"{boxed} \\boxed{{}}"):
            assert score(grader, finished, key) == 1
        unfinished = [
            f"<think>{boxed}, but let me check",
            f"<think>{boxed}</think>\n",
            f"<think>Hm.</think>{boxed}<think>Or is it",
            f"So \\boxed{{{key}",
            f"<answer>{key}",
        ]
        assert [score(grader, text, key) for text in unfinished] == [0] * len(unfinished)
        opened = {"rendered_prompts": "Question?\n<think>\n"}
        assert score(grader, f"{boxed}, but let me check", key, **opened) == 0
        assert score(grader, f"Hm.</think>{boxed}", key, **opened) == 1
        assert score(grader, f"<think>Hm.</think>{boxed}", key, **opened) == 1


def test_of_messages_only_the_models_last_turn_counts():
    def said(content, role="assistant", **fields):
        return {"role": role, "content": content, **fields}

    assert score("math", [said("Let me run it."), said("41", "tool")], 41) == 0
    assert score("math", [said("40"), said("No.", "user"), said([{"type": "text", "text": "41"}])], 41) == 1
    assert score("math", [said(None, reasoning_content="41")], 41) == 0
    assert score("math", [said("41")], 41, prompts=[said("Do not use <think>", "user")]) == 1
    assert score("think_format", [said("41", reasoning_content="Hm.")]) == 1


@pytest.mark.parametrize("prompt", ["Question?", "Question?<think>\n"])
def test_think_format_whether_or_not_the_completion_repeats_the_prompts_tag(prompt):
    assert score("think_format", "<think>\nHm.</think>41", rendered_prompts=prompt) == 1
    assert score("think_format", "<think>\nHm.", rendered_prompts=prompt) == 0
    assert score("think_format", "Hm.</think>41", rendered_prompts=prompt) == prompt.endswith("\n")


@pytest.mark.parametrize(
    ("key", "right", "wrong"),
    [
        ("6.02e23", [r"6.02 \times 10^{23}", "6.02E+23", "6.02×10²³", r"60.2\cdot10^{22}"], ["6.02e22", "6.02"]),
        (9.1e-31, ["9.1 x 10^-31 kg", r"\frac{91}{10^{32}}"], ["9.2e-31", "0", r"\frac{92}{10^{32}}"]),
        ("2e5", ["200,000", "200 000", "20万", r"200{,}000", "200 thousand"], ["5e", "2", "200,001"]),
        (r"\frac{1}{30!}", [r"\frac{31}{31!}"], [r"\frac{1}{32!}", "0"]),
        (r"2^{-80}", [r"4^{-40}"], [r"2^{-81}"]),
        (r"(10^{-9}, 1)", [r"(0.000000001, 1)"], [r"(0.000000002, 1)"]),
        (r"\frac{2}{3}", ["0.666667", "4/6", "⅔", r"\dfrac23", r"\frac{2}{3} \approx 0.67"], ["0.67", "2", "3"]),
        ("1000000", ["1000000.0", "10^6", r"1 \text{ million}"], ["1000000.4", "999999.9999999"]),
        ("3.5", ["3 1/2", r"3\frac{1}{2}", "3½", "x = 7/2"], ["1/2", "31/2", "x > 3.5"]),
        ("7", ["7°", r"7^{\circ}", r"\$7.00", "7本", "7 m", "7m", r"7\,\mathrm{m/s^2}", "7th"], ["7万", "7x", "-7"]),
        ("7", ["7 apples", r"\text{7 square feet}"], ["7 or more", r"\text{not } 7", "7 and a half", "7 squared"]),
        ("30 cm", ["30", r"30\text{ centimeters}", "0.3 m", "30厘米"], ["30 m", r"30 \text{ cm}^2", "30 kg"]),
        ("36 km/h", ["10 m/s", "36 kilometres per hour"], ["36 mph", "36 km"]),
        ("20 °C", ["20℃", r"20^\circ\text{C}", "20 degrees Celsius", "20 degrees"], ["20°F"]),
        (r"37.5\%", ["37.5", "0.375", "37.5 percent", r"\frac38"], ["0.375%", "3.75"]),
        (r"2\sqrt{3}", ["2√3", r"\sqrt{12} \text{ cm}", "2*sqrt(3)", "3.464102"], ["2", "3.46"]),
        (r"\frac{1}{2} m g h", [r"\frac{mgh}{2}"], [r"\frac{1}{2}", "mgh"]),
        (r"\frac{1}{2}at^2", [r"\frac{at^2}{2}"], [r"\frac{1}{2}", "2"]),
        (r"\frac{mg}{k}", ["mg/k"], [r"\frac{mg}{q}"]),
        ("2.5", [r"2.5\,\frac{\text{m}}{\text{s}}", r"2.5~\mathrm{M}", r"\textbf{(D) }2.5"], [r"2.5\mathrm{i}"]),
        ("8", [r"\log_2 256", r"8~\mathrm{m\,s^{-2}}"], [r"\log_2 8"]),
        ("5e6", ["5 × 10⁶ m/s", r"\color{blue}{5000000}"], [r"\text{more than } 5000000"]),
        ("2t", ["t + t"], ["2"]),
        ("0", [r"\sin^2 1 + \cos^2 1 - 1"], ["1e-12", r"e^{-90}"]),
        ("1, 2", ["2, 1", r"x = 1 \text{ or } x = 2", "1 and 2"], ["1", "12"]),
        ("6", ["1 + 2 + 3"], ["1 2 3", "5, 6", "5 or 6", "x = 5, x = 6", "x = 5 or x = 6"]),
        ("2031-04-09", ["2031-04-09"], ["2031-09-04", "2018"]),
    ],
)
def test_notations_of_a_value(key, right, wrong):
    for name in ("math", "accuracy"):
        scores = get(name)([f"So $\\boxed{{{text}}}$." for text in right + wrong], [key] * len(right + wrong))
        assert [text for text, own in zip(right + wrong, scores, strict=True) if own] == right


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"The answer is \frac{3}{8}", "0.375", "8"),
        ("She needs 4 3/4 cups.", "4.75", "0.75"),
        ("**Final answer:** 96, since 8 boxes hold 12 each.", "96", "12"),
        ("The answer is 5. Wait, I forgot one, so it is 6.", "6", "5"),
        ("Answer: 48 were sold in May and half as many in June, which makes 72.", "72", "48"),
        ("Of the 50, 50 x 3/5 = 30 have bloomed.", "30", "50"),
        ("It is 14, not 15.", "14", "15"),
        ("The area is 24 cm^2.", "24", "2"),
        ("It takes 90 minutes, or 1.5 hours.", "90", "60"),
        ("所以一共有３６个。", "36", "3"),
        ("答案是 25，因为 5 的平方。", "25", "5"),
        ("Thus\n\\[\nx^2 - 1\n\\]", "(x-1)(x+1)", "1"),
        (r"The roots are \boxed{2} and \boxed{5}.", "5, 2", "5"),
        ("The limit is 3.2e-8.", "0.000000032", "8"),
    ],
)
def test_the_value_in_prose(response, right, wrong):
    assert [score("math", response, key) for key in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{8} or \boxed{9}",
        r"$\boxed{8}$ $\boxed{9}$",
        "<answer>8</answer><answer>9</answer>",
        "The answer is 8 or 9.",
        "It is 8 days, or maybe 9.",
        "Somewhere between 8 and 9.",
        "It is neither 8 nor 9.",
        "8, 9",
        "是8或9",
    ],
)
def test_a_hedge_between_values_earns_nothing(response):
    assert score("math", response, [8, 9]) == 0


@pytest.mark.parametrize(
    ("response", "picked"),
    [
        ("c", "C"),
        ("**C**", "C"),
        ("C) blue", "C"),
        ("C. The sky scatters short waves, unlike red ones.", "C"),
        (r"$\boxed{\textbf{(C)}\ \text{blue}}$", "C"),
        ("The correct option is **C**.", "C"),
        ("answer: c", "C"),
        ('{"answer": "C"}', "C"),
        ("I would go with C here.", "C"),
        ("Option C is correct, while option D is too dark.", "C"),
        ("(A) is too warm.\n(B) is closer.\n\nC", "C"),
        ("A and B are wrong. D is incorrect too. So C.", "C"),
        ("It is not red but blue.", "C"),
        ("The answer is C, and D is a distractor.", "C"),
        ("The answer is B. Wait, B is wrong. It must be C.", "C"),
        (r"With \boxed{\lambda = 450}, the answer is (C).", "C"),
        ("故选C。", "C"),
        ("正确答案为：Ｃ", "C"),
        ("A选项错误，C选项正确。", "C"),
        ("The answer is A since it is the warmest.", "A"),
        ("The answer is a dark red.", "D"),
        ("A careful look shows green.", "B"),
        ("C\n\nUnlike (B), it is a primary colour.", "C"),
        ("The answer is C. You might think the answer is A.", "C"),
        ("A\nB\nC", None),
        ("A tempting wrong answer is B.", None),
        ("The answer is B, but it could also be C.", None),
        ("It is rich in vitamin C.", None),
        ("The answer is not C.", None),
        ("I don't think the answer is C.", None),
        ("Option C is incorrect.", None),
        ("It isn't blue.", None),
        ("Answer: B/C", None),
        ("Answer: A, B, C, D", None),
        ("The answer is B (green) or maybe C (blue).", None),
        ("The answer is (C) green.", None),
        (r"\boxed{B} or \boxed{C}", None),
        ("A. red\nB. green\nC. blue\nD. dark red", None),
        ("答案是B或C", None),
        ("不选C", None),
    ],
)
def test_the_option_that_a_response_picks(response, picked):
    paid = [letter for letter in "ABCD" if score("choice", response, letter, choices=COLOURS)]
    assert paid == ([picked] if picked else [])


def test_options_that_are_numbers_formulas_or_differ_only_in_case():
    assert score("choice", "The answer is 6.", "D", choices=NUMBERS) == 1
    assert score("choice", "The answer is 6.00.", "D", choices=NUMBERS) == 1
    assert score("choice", "The answer is 6.5.", "D", choices=NUMBERS) == 0
    assert score("choice", r"\boxed{0.5}", "B", choices=["$1$", r"$\frac{1}{2}$"]) == 1
    assert score("math", r"\boxed{\sqrt{8}}", "B", choices=["$1$", r"$2\sqrt{2}$"]) == 1
    assert [score("choice", text, "B", choices=["AA", "Aa", "aa"]) for text in ("AA", "Aa", "aa")] == [0, 1, 0]
    assert score("choice", "21", "B", choices=["A)20", "B)21"]) == 1
    assert [score("choice", text, "AC", choices=COLOURS) for text in ("A, C", "CA", "A", "ABC")] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "cell", [2, 2.0, "2", "2.0", " 2 ", np.int64(2), np.float32(2), Decimal("2.00"), np.array([2])]
)
def test_the_type_of_a_cell_changes_no_grade(cell):
    for name in ("math", "exact_match", "accuracy", "verdict"):
        assert [score(name, text, cell) for text in ("2", "1")] == [1, 0]
    for choices in (COLOURS, np.array(COLOURS), None):
        assert [score("choice", text, cell, choices=choices) for text in "BC"] == [0, 1]
    for choices in (NUMBERS, [4, 2, 0, 6], [4.0, 2.0, 0.0, 6.0]):
        problem = grading.key_problem(grading.accuracy, cell, choices)
        assert "text it names (B) '2'" in problem and "index it names (C) '0'" in problem and "answer_is" in problem


@pytest.mark.parametrize(
    ("key", "choices", "columns", "right"),
    [
        (2, NUMBERS, {"question": "q", "subject": "algebra"}, "C"),
        ("2", NUMBERS, {"question": "q", "task": "sound", "sub-category": "counting"}, "B"),
        ("2", NUMBERS, {"answer_is": "index"}, "C"),
        (2, NUMBERS, {"question": "q", "subject": "algebra", "answer_is": "text"}, "B"),
        (6, NUMBERS, {}, "D"),
        (1, NUMBERS, {}, "B"),
        ("A", ["B", "A"], {"options": ["B", "A"], "subject": "logic", "level": 1}, "A"),
        ("(A)", ["B", "A"], {}, "A"),
        ("B", ["b", "x"], {}, "B"),
        ("['b', 'a']", ["['a', 'b']", "['b', 'a']"], {}, "B"),
    ],
)
def test_a_key_with_one_reading_or_a_known_layout_is_usable(key, choices, columns, right):
    for name in ("accuracy", "choice", "math"):
        assert grading.key_problem(get(name), key, choices, columns) is None
        assert [own for own in "ABCD" if score(name, f"({own})", key, choices=choices, **columns)] == [right]


def test_unusable_keys_are_named():
    assert "text or letter" in grading.key_problem(get("choice"), "A", ["B", "A"])
    assert "index from 0" in grading.key_problem(get("choice"), 4, COLOURS)
    assert "must be one of" in grading.key_problem(get("choice"), 1, COLOURS, {"answer_is": "number"})
    assert "['city']" in grading.key_problem(get("exact_match"), {"city": "Lima"}, None)
    assert grading.key_problem(lambda completions: [], {"city": "Lima"}, None) is None
    with pytest.raises(UserError, match="city"):
        score("exact_match", "Lima", {"city": "Lima"})
    keys, choices = ["Lima", {"city": "Lima"}, None, 1], [None, None, None, COLOURS]
    assert grading.keys_failing_themselves(grading.accuracy, keys, choices) == [1]
    assert grading.keys_failing_themselves(get("verdict"), ["tie", "Lima"], None) == [1]
    assert grading.keys_failing_themselves(get("think_format"), keys, choices) == []


@pytest.mark.parametrize(
    "key",
    [
        {"target": np.array(["Cusco", "Lima"])},
        {"text": ["Lima"], "answer_start": [17]},
        {"value": "Ciudad de los Reyes", "aliases": ["Lima"]},
        '{"target": ["Cusco", "Lima"]}',
        "{'target': array(['Cusco', 'Lima'], dtype=object)}",
        "['Cusco' 'Lima']",
        '["\\u004cima"]',
    ],
)
def test_keys_in_dicts_and_lists(key):
    assert [score("accuracy", text, key) for text in ("<answer>lima。</answer>", "17", "Quito")] == [1, 0, 0]


def test_a_name_with_a_number_in_it_is_text():
    for key, wrong in [
        ("Area 51", "51"),
        ("12 Monkeys", "12"),
        ("9 May 1950", "1950"),
        ("CO2", "2CO"),
        ("7 cats", "7 dogs"),
    ]:
        assert [score("accuracy", f"<answer>{text}</answer>", key) for text in (key, wrong)] == [1, 0]


def test_any_key_matches_itself():
    pieces = ["1", "25", ".5", "e3", "x", "A", "or", "not", "May", "cm", "元", "万", r"\pi", r"\frac{1}{2}", "²", "'a'"]
    pieces += list("  ,.:-+/^=%$()[]*")
    generator = random.Random(0)
    keys = ["".join(generator.choices(pieces, k=generator.randint(1, 6))) for _ in range(1500)]
    keys = [key for key in keys if key.strip()]
    for name in ("accuracy", "math", "exact_match", "choice"):
        scores = get(name)([f"<answer>{key}</answer>" for key in keys], keys)
        assert [key for key, own in zip(keys, scores, strict=True) if own != 1] == []


def test_no_response_makes_a_grader_raise(monkeypatch):
    monkeypatch.setattr(symbolic, "equivalent", lambda pairs: dict.fromkeys(pairs, False))
    pieces = [
        *RUNS,
        *"0/^-=%°~≈√½٣ßİ,:)]eBm\0",
        "\\frac",
        "</answer>",
        "</think>",
        " million",
        " km",
        "dark red",
        "1e999",
    ]
    generator = random.Random(1)
    texts = ["".join(generator.choices(pieces, k=generator.randint(0, 9))) for _ in range(300)]
    texts += [f"<answer>{text}</answer>" for text in texts]
    for key, choices in [("3 m", None), ("x/2", None), ("Lima", None), ("B", COLOURS), ("B", NUMBERS), ("B", None)]:
        assert set(grading.accuracy(texts, [key] * len(texts), [choices] * len(texts))) <= {0, 1}


RUNS = [" ", "\n", "1", "1,", "1 ", "{", "}", "$", "\\", "\\(", "(", "*", "#### ", "\\boxed{", "\\boxed{1}", "\\text{"]
RUNS += ["<answer>", "A ", "B or ", "not ", "answer ", "a", "²", "万", "\u0315\u0300", "\\begin{x}", ".", "the "]


@pytest.mark.parametrize("length", [1900, 8000, pytest.param(200_000, marks=pytest.mark.full)])
def test_long_runs_of_any_character_are_graded(length, monkeypatch):
    """The alarm makes a pattern that backtracks fail this test, where it would otherwise hang."""
    monkeypatch.setattr(symbolic, "equivalent", lambda pairs: dict.fromkeys(pairs, False))
    previous = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"{name} does not finish on {run!r}"))
    try:
        for run in RUNS:
            text = f"answer {run * (length // len(run))} x"
            for name, key in (("math", "77"), ("choice", "D"), ("exact_match", "Lima"), ("verdict", "tie")):
                signal.setitimer(signal.ITIMER_PROF, 2 + length / 20_000)
                choices = [COLOURS if name == "choice" else None] * 2
                assert get(name)([text, f"<answer>{text}</answer>"], [key] * 2, choices=choices) == [0, 0]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def graded_with_timeouts(answers, key):
    logged = {}
    responses = [f"\\boxed{{{answer}}}" for answer in answers]
    with ThreadPoolExecutor() as thread:  # signals would not work there
        scores = thread.submit(get("math"), responses, [key] * len(answers), logged.__setitem__).result()
    return scores, logged["math_timeouts"]


def test_huge_powers_are_wrong_without_being_worked_out():
    towers = [f"9^{{9^{{9^{{{top}}}}}}}" for top in range(9, 19)] + ["9^9^9^9", "(10^{12})!", "1 - 7^{7^{77}}"]
    assert graded_with_timeouts([*towers, r"\sqrt{121}"], "11") == ([0] * len(towers) + [1], 0)


SLOW = [f"(x+y+z+{n})^{{400}} - (x-y)^{{399}}" for n in range(1, 5)]


def test_slow_checks_are_counted_and_do_not_starve_quick_ones(monkeypatch):
    monkeypatch.setattr(symbolic, "ROUND_SECONDS", (0.05, 0.4))
    honest = "x + x + x + x + x + x + x + x + x + x - 7x"  # longer than the others, so it is checked last
    assert graded_with_timeouts([*SLOW, honest], "3x") == ([0] * len(SLOW) + [1], len(SLOW))


def test_a_batch_ends_at_its_deadline_and_the_next_one_has_a_worker(monkeypatch):
    monkeypatch.setattr(symbolic, "ROUND_SECONDS", (0.01, 3600.0))
    monkeypatch.setattr(symbolic, "BATCH_SECONDS", 0.3)
    assert graded_with_timeouts(SLOW, "4x") == ([0] * len(SLOW), len(SLOW))
    monkeypatch.undo()
    assert graded_with_timeouts(["x + 3x"], "4x") == ([1], 0)


def test_numbers_and_repeated_formulas_need_no_worker(monkeypatch):
    assert score("math", r"\boxed{\sqrt{169}}", 13) == 1
    monkeypatch.setattr(symbolic, "_idle", None)
    answers = [r"\sqrt{169}", r"\frac{26}{2}", "1.3e1", "13 cm", "x = 13", "14", r"12\frac{1}{2}", r"\text{no idea}"]
    assert graded_with_timeouts(answers, "13") == ([1] * 5 + [0] * 3, 0)


@pytest.mark.parametrize(
    ("key", "right", "wrong"),
    [
        (
            "52_8",
            ["52_{8}", "52", "52₈", r"52_{\text{eight}}", "(52)_8", "42_{10} = 52_8"],
            ["52_6", "52_{10}", "53_8"],
        ),
        ("1A_{16}", ["1A_{16}", "1A"], ["1A_{12}", "1B_{16}"]),
        ("2A_1", ["A_1 + A_1"], ["2A_2", "2"]),
        ("x_1 + x_2", ["x_2 + x_1"], ["x_1 + x_3"]),
        (r"\$5", ["5", r"\$5.00", r"500 \text{ cents}", "5 dollars per hour", "5 each"], ["5 cents", "5¢", "€5"]),
        ("5 cents", [r"\$0.05", "5", "5¢"], [r"\$5", "$5"]),
        ("£1,200", ["1200 pounds", r"£1{,}200"], ["1200 pence", r"\$1200"]),
        ("2000000", [r"\$2 \text{ million}", r"\$1500000 + \$500000 = \$2000000"], [r"\$2"]),
        (
            r"\frac{1}{3}",
            [r"0.\overline{3}", r".\bar3", r"0.\dot{3}", r"0.3\overline{33}"],
            [r"0.\overline{30}", "0.3"],
        ),
        (r"-2.1\overline{6}", [r"-\frac{13}{6}", "-2.166667"], [r"-2.\overline{16}", "-2.16"]),
        ("1/7", [r"0.\dot{1}4285\dot{7}"], [r"0.\dot{1}\dot{4}"]),
        (True, [r"\text{Yes}", "true", "是"], [r"\text{No}", "False", "yes or no"]),
        ("no", ["False", r"\textbf{No.}"], ["True"]),
        ("4", ["4"], [r"\text{at least } 4", r"4 \text{ at most}", r"\text{under } 4", r"\geq 4"]),
    ],
)
def test_bases_money_repeating_decimals_and_truth_values(key, right, wrong):
    test_notations_of_a_value(key, right, wrong)


def test_a_repeating_decimal_equals_the_fraction_whose_long_division_gives_it():
    for denominator in (3, 6, 7, 11, 12, 13, 22, 27):
        for numerator in (1, 5 * denominator + 1):
            digits, remainders = "", [numerator % denominator]
            while remainders[-1] not in remainders[:-1]:
                digit, remainder = divmod(10 * remainders[-1], denominator)
                digits += str(digit)
                remainders.append(remainder)
            start = remainders.index(remainders[-1])
            response = rf"\boxed{{{numerator // denominator}.{digits[:start]}\overline{{{digits[start:]}}}}}"
            assert score("math", response, f"{numerator}/{denominator}") == 1
            assert score("math", response, f"{numerator + 1}/{denominator}") == 0


def test_a_value_that_is_doubted_or_only_a_bound_is_no_answer():
    wrong = [
        "I don't think the answer is 4.",
        "2 + 2 = 4. But I do not believe that it is 4.",
        "I doubt the answer is 4.",
        "I'm not sure whether the result is 4.",
        "The answer is at least 4.",
        "We have 4. So the answer is no more than 4.",
        "Answer: larger than 4",
        "The answer is 4 at most.",
        "答案至少是4。",
        "我不认为答案是4。",
    ]
    right = [
        "She needs at least 4 buses.",
        "I don't think the answer is 5. It is 4.",
        "The answer is 4. I don't think it is 5.",
        "I didn't think the answer is 4, but 2 + 2 = 4.",
        "There is no doubt that the answer is 4.",
        "It costs $4. That is all.",
    ]
    assert [text for text in wrong + right if score("math", text, 4)] == right
    assert [score("math", text, "4 cents") for text in ("It costs $4.", r"It is $\$4$.", "It is $4$.")] == [0, 0, 1]
    assert score("choice", "B", True, choices=["No", "Yes"]) == 1
