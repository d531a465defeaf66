"""Generated dialogues on every original chat template that trl ships. Run this file to print the counts."""

import itertools
import random
import re
import tempfile
from collections import Counter, defaultdict

import pytest
from chat_families import ORIGINALS, encoder_of, group_of, segments

from lightrft_like.errors import UserError

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"About {name}.",
            "parameters": {
                "type": "object",
                "properties": {
                    "place": {"type": "string", "description": "Where."},
                    "count": {"type": "integer", "description": "How many."},
                    "exact": {"type": "boolean", "description": "Whether."},
                },
                "required": ["place"],
            },
        },
    }
    for name in ("look_up", "measure")
]
FEATURES = ("system", "reasoning", "turns", "calls", "several calls", "text beside calls")
FAMILIES = ("qwen", "llama", "gemma", "mistral", "deepseek", "glm", "gptoss")


def dialogue(features, seed):
    """Each text has a word of its own, which says whose it is: `given` for the row's, `said` for the model's."""
    chance, numbers = random.Random(seed), itertools.count()

    def words(owner):
        extra = chance.choice(["", " 15", ' a "b" & c', " <answer>4</answer>", "\nx\n\ny", " 北京 é", " assistant"])
        return f"{owner}{next(numbers)}x{extra}"

    def reply(**fields):
        turn = {"role": "assistant", "content": words("said")} | fields
        if "reasoning" in features and chance.random() < 0.8:
            # Reasoning often quotes the answer, so a search for the answer's text would stop early.
            reasoning = f"{words('said')}, so {turn['content'][-2:]} it is"
            form = chance.choice(["reasoning_content", "thinking", "inline"])
            inline = {"content": f"<think>\n{reasoning}\n</think>\n\n{turn['content']}"}
            return turn | (inline if form == "inline" else {form: reasoning}), turn | {"reasoning": reasoning}
        return turn, turn

    def given(role, **fields):
        return ({"role": role, "content": words("given")} | fields,) * 2

    pairs = [given(chance.choice(["system", "developer"]))] if "system" in features else []
    for _ in range(chance.randint(2, 3) if "turns" in features else 1):
        pairs.append(given("user"))
        for _ in range(chance.randint(1, 2) if "calls" in features else 0):
            calls = []
            for _ in range(2 if "several calls" in features else 1):
                arguments = {"place": f"said{next(numbers)}x b", "count": chance.randint(0, 99), "exact": False}
                function = {"name": chance.choice(TOOLS)["function"]["name"], "arguments": arguments}
                calls.append({"id": f"call_{next(numbers)}", "type": "function", "function": function})
            pairs.append(reply(tool_calls=calls, **({} if "text beside calls" in features else {"content": ""})))
            pairs += [given("tool", tool_call_id=call["id"]) for call in calls]
        pairs.append(reply())
    row = {"messages": [written for written, _ in pairs]} | ({"tools": TOOLS} if "calls" in features else {})
    return row, [meant for _, meant in pairs if meant["role"] == "assistant"]


def dialogues(repeats):
    """Every combination of the first four features, and each of the others beside calls."""
    mixes = [set(mix) for size in range(5) for mix in itertools.combinations(FEATURES[:4], size)]
    mixes += [{"calls", extra, *others} for extra in FEATURES[4:] for others in ([], ["reasoning", "turns"])]
    return [(mix, *dialogue(mix, 100 * repeat + i)) for repeat in range(repeats) for i, mix in enumerate(mixes)]


def check(encoder, row, replies):
    chat, decode = encoder.chat, encoder.tokenizer.decode
    sequences, parsed, trained_text = segments(group_of(encoder, row)), [], ""
    whole_text = "".join(decode(ids) for runs in sequences for ids, _ in runs)
    for runs in sequences:
        context = ""
        for ids, trained in runs:
            if trained:
                assert [token in chat.stop_ids for token in ids] == [False] * (len(ids) - 1) + [True], decode(ids)
                parsed.append(chat.parse(ids, context, row.get("tools")))
                trained_text += decode(ids)
            context += decode(ids)

    # 1. Every text of the row is in the result.
    assert set(re.findall(r"(?:given|said)\d+x|About \w+", str(row))) <= set(
        re.findall(r"(?:given|said)\d+x|About \w+", whole_text)
    )
    # 2. Only the assistant's text is trained, and all of it once.
    assert sorted(re.findall(r"(?:given|said)\d+x", trained_text)) == sorted(re.findall(r"said\d+x", str(replies)))
    # 3. Parsing what was trained gives the turn back.
    expected = []
    for reply in replies:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in reply.get("tool_calls", ())]
        in_turns = [calls] if chat.calls.parallel or not calls else [[call] for call in calls]
        reasoning, answer = reply.get("reasoning", ""), reply["content"]
        if calls and answer and chat.reasoning.open.startswith("<|channel|>analysis"):
            reasoning, answer = (
                f"{reasoning}\n\n{answer}".strip(),
                "",
            )  # gpt-oss's template takes text beside a call for reasoning
        expected += [(reasoning, answer, in_turns[0]), *(("", "", own) for own in in_turns[1:])]
    assert [(p.reasoning, p.answer, [(c.name, c.arguments) for c in p.tool_calls]) for p in parsed] == expected


def outcomes(template, parent, repeats):
    """For each dialogue: its features, and why it was refused, or None if it holds all three properties."""
    encoder, results = encoder_of(template, parent), []
    for features, row, replies in dialogues(repeats):
        try:
            check(encoder, row, replies)
            results.append((features, None))
        except UserError as error:
            results.append((features, re.sub(r"\d+", "N", str(error).partition(": ")[2])))
    return results


def stock_writes_calls(encoder):
    """Asked of transformers directly, in each form that a template may want."""
    for arguments in ({"place": "Oslo"}, '{"place": "Oslo"}'):
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "look_up", "arguments": arguments}}
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        try:
            if "Oslo" in encoder.tokenizer.apply_chat_template(turns, tokenize=False):
                return True
        except Exception:
            continue
    return False


@pytest.mark.parametrize("repeats", [1, pytest.param(5, marks=pytest.mark.full)])
@pytest.mark.parametrize("template", ORIGINALS)
def test_a_dialogue_is_trained_whole_and_parses_back_or_is_refused(template, repeats, tmp_path):
    refused = [(features, reason) for features, reason in outcomes(template, tmp_path, repeats) if reason]
    # Nothing is refused but what the template has no way to write.
    assert all("calls" in features for features, _ in refused), refused
    assert not (refused and stock_writes_calls(encoder_of(template, tmp_path))), refused


def test_the_named_families_are_among_the_templates():
    assert all(any(name.startswith(family) for name in ORIGINALS) for family in FAMILIES)


if __name__ == "__main__":
    counts, reasons = Counter(), defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder:
        for name in ORIGINALS:
            for _, reason in outcomes(name, folder, repeats=5):
                counts["refused" if reason else "held"] += 1
                if reason:
                    reasons[reason][name] += 1
    print(f"{len(ORIGINALS)} templates: {counts['held']} dialogues held, and {counts['refused']} were refused")
    for reason, names in sorted(reasons.items(), key=lambda item: -item[1].total()):
        print(f"{names.total():5} {reason}\n      {', '.join(names)}")
