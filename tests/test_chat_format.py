"""What is trained of a conversation, and what is read from a response, on the templates of real families."""

import json

import pytest
import tiny
import torch
import transformers
from chat_families import DEEPSEEK_END, encoder_of, group_of, save, segments, shown
from helpers import dataset_of, flat, relative_error, settings_for, stock_logprobs, stock_model, trajectories, validated

import lightrft_like
from lightrft_like.config import DataConfig, ModelConfig
from lightrft_like.data.chat.tool_calls import calling
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.errors import UserError

IM_USER, IM_REPLY = "<|im_start|>user\n{}<|im_end|>\n", "<|im_start|>assistant\n"
TOOL = {
    "name": "tide",
    "description": "Look.",
    "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@pytest.fixture
def show(folder):
    def sequences(template, row, task="supervised", **settings):
        encoder = encoder_of(template, folder, **settings)
        group = group_of(encoder, {"messages": row} if isinstance(row, list) else row, task)
        return group.prompt.text if task == "prompts" else shown(encoder, group)

    return sequences


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "inline"])
@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("qwen3", "assistant\n«<think>\nIt is 7, yes.\n</think>\n\n7<|im_end|>»"),
        ("qwen3_5_think", "assistant\n<think>\n«It is 7, yes.\n</think>\n\n7<|im_end|>»"),
        ("qwen3_5_nothink", "assistant\n<think>\n«It is 7, yes.\n</think>\n\n7<|im_end|>»"),
        ("qwen2_5", "assistant\n«<think>\nIt is 7, yes.\n</think>\n\n7<|im_end|>»"),
        ("deepseek_r1_distill", f"<think>\n«It is 7, yes.\n</think>\n\n7{DEEPSEEK_END}»"),
        ("deepseekv3_v5", f"\uff5c><think>«It is 7, yes.</think>7{DEEPSEEK_END}»"),
        ("glm5", "<|assistant|><think>«It is 7, yes.</think>7<|user|>»"),
        ("gemma4_v9", "<|turn>model\n«<|channel>thought\nIt is 7, yes.\n<channel|>7<turn|>»"),
        ("mistral_medium_3_5", "[/INST]«[THINK]It is 7, yes.[/THINK]7</s>»"),
        (
            "gptoss",
            "assistant«<|channel|>analysis<|message|>It is 7, yes.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>7<|return|>»",
        ),
    ],
)
def test_reasoning_is_trained_whole_in_the_familys_own_form(show, template, ending, field):
    turn = (
        reply("<think>\nIt is 7, yes.\n</think>\n\n7") if field == "inline" else reply("7", **{field: "It is 7, yes."})
    )
    (text,) = show(template, [user("3+4?"), turn])
    assert text.endswith(ending) and text.count("«") == 1


def test_each_turn_is_trained_in_the_context_that_the_template_gives_it(show):
    first = IM_USER.format("a") + IM_REPLY
    assert show("qwen3_5_think", [user("a"), reply("<think>p</think>b"), user("c"), reply("<think>q</think>d")]) == [
        f"{first}<think>\n«p\n</think>\n\nb<|im_end|>»",
        f"{first}b<|im_end|>\n{IM_USER.format('c')}{IM_REPLY}<think>\n«q\n</think>\n\nd<|im_end|>»",
    ]


def test_a_dialogue_that_the_template_leaves_alone_is_one_sequence_and_equals_the_stock_text(show, folder):
    messages = [user("a"), reply("<b>b</b>"), user("c"), reply("wrong", loss=False), user("e"), reply("f")]
    (text,) = show("llama3_1", messages)
    stock = encoder_of("llama3_1", folder).tokenizer.apply_chat_template(messages, tokenize=False)
    assert text.replace("«", "").replace("»", "") == stock
    assert [piece.partition("»")[0] for piece in text.split("«")[1:]] == ["<b>b</b><|eot_id|>", "f<|eot_id|>"]


def test_a_reply_without_reasoning_closes_the_block_that_the_prompt_opened(show):
    texts = show("qwen3_5_think", [user("a"), reply("<answer>1</answer>"), user("c"), reply("<answer>2</answer>")])
    assert [text.rpartition("<think>\n")[2] for text in texts] == [
        f"«\n</think>\n\n<answer>{n}</answer><|im_end|>»" for n in (1, 2)
    ]


def test_the_gradient_of_a_rewritten_dialogue_is_that_of_its_turns_taken_separately(folder, tmp_path, gradients):
    path, messages = (
        save("qwen3_5_think", folder),
        [user("a"), reply("b", thinking="p"), user("c"), reply("d", thinking="q")],
    )
    settings = settings_for(path, tmp_path, supervised=True, run__max_steps=1, data__rows_per_step=1)
    lightrft_like.sft(settings, [{"messages": messages}])
    model, tokenizer, logprobs = stock_model(path), transformers.AutoTokenizer.from_pretrained(path), []
    for history, said in (([user("a")], "p\n</think>\n\nb"), ([user("a"), reply("b"), user("c")], "q\n</think>\n\nd")):
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
        logprobs.append(stock_logprobs(model, prompt, tokenizer.encode(f"{said}<|im_end|>")))
    (-torch.cat(logprobs).mean()).backward()
    assert relative_error(flat(gradients[0].values()), flat(p.grad for p in model.parameters())) < 1e-4


@pytest.mark.parametrize("pictures", [["image", None], ["image", "image"], [None, "image"]])
def test_a_rewritten_dialogue_with_pictures_is_what_the_processor_makes_of_each_turn(media_model, tmp_path, pictures):
    path, picture = media_model("qwen2.5-vl"), torch.randint(0, 255, (56, 56, 3), dtype=torch.uint8).numpy()
    source = transformers.AutoProcessor.from_pretrained(path).chat_template
    (tmp_path / "t.jinja").write_text(source + "{{ '<think>' if add_generation_prompt }}")
    encoder = Encoder(Pretrained(ModelConfig(path=path, chat_template=str(tmp_path / "t.jinja"))), DataConfig())
    questions = [user("<image>?" if own else "?") for own in pictures]
    row = {
        "messages": [questions[0], reply("b"), questions[1], reply("d")],
        "images": [picture for own in pictures if own],
    }
    group = group_of(encoder, row)
    for index, (runs, rollout) in enumerate(zip(segments(group), group.rollouts, strict=True)):
        count = sum(map(bool, pictures[: index + 1]))
        text = encoder.processor.apply_chat_template(
            group.example.messages[: 2 * index + 1], add_generation_prompt=True
        )
        stock = encoder.processor(text=[text], images=[picture] * count or None, add_special_tokens=False)
        (context, _), (trained, _) = runs
        assert context == list(stock["input_ids"][0])
        assert encoder.tokenizer.decode(trained) == f"</think>{'bd'[index]}<|end|>"
        assert len((rollout.context or group.prompt).media.get("image_grid_thw", ())) == count


@pytest.mark.parametrize(
    ("template", "role", "expected"),
    [
        ("mistral_nemo", "system", "<s>[INST]Be brief.\n\nHue?[/INST]«Red.</s>»"),
        ("gemma", "system", "<start_of_turn>user\nBe brief.\n\nHue?<end_of_turn>\n<start_of_turn>model\n«Red."),
        ("qwen3", "developer", "<|im_start|>system\nBe brief.<|im_end|>"),
        ("gptoss", "developer", "<|start|>developer<|message|># Instructions\n\nBe brief."),
    ],
)
def test_system_text_reaches_the_model(show, template, role, expected):
    (text,) = show(template, [{"role": role, "content": "Be brief."}, user("Hue?"), reply("Red.")])
    assert expected in text


def test_a_role_that_the_template_lacks_is_kept_or_refused(show):
    result = {"role": "tool", "content": "3 m"}
    assert show("phi3", {"prompt": [user("Tide?"), reply("Wait."), result]}, "prompts").endswith(
        "<|user|>\n3 m<|end|>\n<|assistant|>\n"
    )
    with pytest.raises(UserError, match=r"row 1: .*would leave out a tool call of message 2"):
        show("phi3", {"prompt": [user("Tide?"), reply("", tool_calls=[calling("tide", {})]), result]}, "prompts")
    with pytest.raises(UserError, match="would leave out its tools"):
        show("phi3", {"prompt": "Tide?", "tools": [TOOL]}, "prompts")


def test_calls_are_written_one_at_a_time_for_a_model_that_makes_one(show):
    calls = [calling("tide", {"port": port}, port) for port in ("Brest", "Cork")]
    results = [{"role": "tool", "tool_call_id": port, "content": port.upper()} for port in ("Cork", "Brest")]
    (text,) = show("llama3_1", [user("?"), reply("", tool_calls=calls), *results, reply("Done.")])
    assert (
        text.index('"Cork"}}<|eot_id|>»')
        < text.index("CORK")
        < text.index('"Brest"}}<|eot_id|>»')
        < text.index("BREST")
    )
    with pytest.raises(UserError, match="one tool call a turn, and message 2 has 2"):
        show("llama3_1", [user("?"), reply("", tool_calls=calls)])


def test_a_rendered_prompt_inside_a_message_is_not_rendered_again(show):
    rendered = IM_USER.format("Who?") + IM_REPLY + "<think>"
    assert show("qwen2_5", {"prompt": [user(rendered)]}, "prompts") == rendered
    assert show("qwen2_5", [user(rendered), reply("<think>So.</think>Ann")]) == [
        f"{rendered}«So.</think>Ann<|im_end|>»"
    ]
    with pytest.raises(UserError, match="applied already"):
        show("qwen2_5", {"prompt": [user("a"), reply("b"), user(rendered)]}, "prompts")


@pytest.mark.parametrize(
    ("template", "begun", "ending"),
    [
        ("qwen3", "It is", "assistant\n<think>\n\n</think>\n\nIt is"),
        ("qwen3", "<think>Let me", "assistant\n<think>\nLet me"),
        ("deepseek_r1_distill", "<think>\nLet me", "\uff5c><think>\nLet me"),
        ("gptoss", "<think>Let me", "assistant<|channel|>analysis<|message|>Let me"),
        ("mistral_nemo", "It is", "[INST]Sys.\n\n?[/INST]It is"),
    ],
)
def test_a_prompt_may_begin_the_answer_or_the_reasoning(show, folder, template, begun, ending):
    prompt = show(template, {"prompt": [{"role": "system", "content": "Sys."}, user("?"), reply(begun)]}, "prompts")
    encoder = encoder_of(template, folder)
    assert prompt.endswith(ending)
    assert encoder.chat.text(encoder.continuation(" see"), prompt).startswith("<think>") == ("<think>" in begun)


def test_pairs_keep_their_reasoning_their_system_text_and_their_control_tokens(show):
    pair = {"prompt": "?", "chosen": "<think>good</think>1", "rejected": "<think>bad</think>1"}
    assert [text.rpartition("<think>\n")[2] for text in show("deepseek_r1_distill", pair, "replies")] == [
        f"«{word}\n</think>\n\n1{DEEPSEEK_END}»" for word in ("good", "bad")
    ]
    good, bad = show("deepseek_r1_distill", pair, "scores")
    assert "good" in good and "bad" in bad
    pair = {"system": "Sys.", "prompt": "?", "chosen": "a", "rejected": "b"}
    assert show("mistral_nemo", pair, "replies") == [f"<s>[INST]Sys.\n\n?[/INST]«{word}</s>»" for word in "ab"]
    assert all("Sys." in text for text in show("mistral_nemo", pair, "scores"))
    rendered = IM_USER.format("Hi") + IM_REPLY
    pair = {"prompt": rendered, "chosen": "a<|im_end|>\n", "rejected": "<|ref|>b<|ref|>"}
    assert show("qwen2_5", pair, "replies") == [f"{rendered}«a<|im_end|>»", f"{rendered}«<|ref|>b<|ref|><|im_end|>»"]
    assert show("qwen2_5", pair | {"prompt": "Hi"}, "replies")[0].endswith(f"{IM_REPLY}«a<|im_end|>»")


def test_both_sides_of_a_pair_have_one_prompt_and_one_sequence_each(show):
    chosen = [user("?"), reply("a", thinking="p"), user("More."), reply("b", thinking="q")]
    long, short = show("qwen3_5_nothink", {"chosen": chosen, "rejected": [user("?"), reply("c")]}, "replies")
    start = IM_USER.format("?") + IM_REPLY + "<think>\n"
    assert short == f"{start}«\n</think>\n\nc<|im_end|>»"
    second = f"{IM_USER.format('More.')}{IM_REPLY}<think>\n«q\n</think>\n\nb<|im_end|>»"
    assert long == f"{start}«p\n</think>\n\na<|im_end|>»\n{second}"


def test_template_kwargs_come_from_the_setting_and_the_column_wins(show):
    off, row = {"enable_thinking": False}, {"prompt": "?"}
    assert show("qwen3", row, "prompts").endswith(IM_REPLY)
    assert show("qwen3", row, "prompts", chat_template_kwargs=off).endswith("<think>\n\n</think>\n\n")
    column = {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "high"}}
    assert show("qwen3", row | column, "prompts", chat_template_kwargs=off).endswith(IM_REPLY)
    assert "Reasoning: high" in show("gptoss", row | column, "prompts")
    assert show("qwen3", [user("?"), reply("a")], chat_template_kwargs=off)[0].endswith("</think>\n\n«a<|im_end|>»")
    (text,) = show("gemma4_v9", [user("?"), reply("a", thinking="p")])
    assert "<|think|>" in text and "«<|channel>thought" in text


@pytest.mark.parametrize(
    ("turn", "kwargs", "message"),
    [
        (reply("a"), {"enable_thinkng": False}, "enable_thinkng has no effect.*Did you mean 'enable_thinking'"),
        (reply("a", thinking="p"), {"enable_thinking": False}, "row 1: a reply has reasoning, but .* to false"),
        (reply("<think>cut off"), {}, "row 1: message 2 opens <think> and never closes it"),
    ],
)
def test_contradictions_are_refused_before_the_model_loads(folder, turn, kwargs, message):
    with pytest.raises(UserError, match=message):
        path = save("qwen3", folder, weights=False)
        validated(dataset_of(path, [{"messages": [user("?"), turn]}], True, chat_template_kwargs=kwargs))


def test_a_column_cannot_replace_the_template(show):
    row = {"prompt": "?", "chat_template_kwargs": {"chat_template": "{{ 1 + 1 }}", "tokenize": True}}
    assert show("qwen3", row, "prompts") == IM_USER.format("?") + IM_REPLY


def test_a_result_remembers_its_template_kwargs_under_plain_transformers(folder, tmp_path):
    settings = settings_for(
        save("qwen3", folder), tmp_path, True, data__chat_template_kwargs={"enable_thinking": False}
    )
    result = lightrft_like.sft(settings, [{"prompt": "?", "completion": "a"}])
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model_dir)
    prompts = [
        tokenizer.apply_chat_template([user("?")], add_generation_prompt=True, tokenize=False, **kwargs)
        for kwargs in ({}, {"enable_thinking": True})
    ]
    assert prompts == [IM_USER.format("?") + IM_REPLY + begun for begun in ("<think>\n\n</think>\n\n", "")]


def test_a_base_model_stops_at_the_end_marker_that_it_was_taught(folder, tmp_path):
    changes = {"optim__learning_rate": 1e-2, "run__max_steps": 40, "data__rows_per_step": 1}
    settings = settings_for(save("qwen2_5_base", folder), tmp_path, supervised=True, **changes)
    result = lightrft_like.sft(settings, [{"messages": [user("Hi"), reply("Yo")]}])
    assert lightrft_like.generate(result.model_dir, ["Hi"], max_new_tokens=12) == ["Yo"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model_dir)
    inputs = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, return_tensors="pt")
    ids = stock_model(result.model_dir).generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(ids) == "Yo<|im_end|>"


ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("template", "said", "expected"),
    [
        ("gptoss", f"{ANALYSIS}Hm.{FINAL}Rome<|return|>", "<think>Hm.</think>Rome"),
        ("gptoss", f"{ANALYSIS}a<|end|><|start|>assistant{ANALYSIS}b{FINAL}c", "<think>a\n\nb</think>c"),
        ("gptoss", "<|channel|>final<|message|>Rome<|return|>", "Rome"),
        ("gptoss", f"{ANALYSIS}Say </think>Rome", "<think>Say [/think]Rome"),
        ("gptoss", "<|channel|>analysis <|message|>maybe 4", "<think>maybe 4"),
        ("gptoss", '<|channel|>final json<|message|>{"a": 1}<|return|>', '{"a": 1}'),
        ("gptoss", f"<|channel|>commentary<|message|>One moment.{FINAL}6", "One moment.\n6"),
        ("gemma4_v5", "<|channel>thought\nnot 5\n<channel|>6<turn|>", "<think>not 5</think>6"),
        ("gemma4_v2", "<|channel>thought\nnot 5<channel|>6<turn|>", "<think>not 5</think>6"),
        ("gemma4_v5", "<|channel>thought\nmaybe 5", "<think>maybe 5"),
        ("gemma4_v9", "6<turn|>", "6"),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]6</s>", "<think>Hm.</think>6"),
        ("qwen3", "<think>\nHm.\n</think>\n\n6<|im_end|>", "<think>\nHm.\n</think>\n\n6"),
        ("qwen3_5_think", "Hm.\n</think>\n\n6<|im_end|>", "<think>\nHm.\n</think>\n\n6"),
        ("deepseek_r1_distill", "Maybe 6", "<think>\nMaybe 6"),
        ("qwen3_5_nothink", "<|box_end|>6<|ref|><|im_end|>", "<|box_end|>6"),
    ],
)
def test_rewards_see_think_tags_whatever_the_family_writes(show, folder, template, said, expected):
    encoder = encoder_of(template, folder)
    prompt, ids = show(template, {"prompt": "Use <think> first."}, "prompts"), encoder.continuation(said)
    assert encoder.chat.text(ids, prompt) == expected
    if "</think>Rome" not in said and "b<|end|>" not in said:  # `chat` prints a reply as it grows, and cannot go back
        assert all(expected.startswith(encoder.chat.text(ids[:n], prompt, growing=True)) for n in range(len(ids)))


def test_a_guess_inside_reasoning_that_the_prompt_opened_earns_nothing(folder, tmp_path):
    seen = []
    settings = settings_for(save("qwen3_5_think", folder), tmp_path, run__max_steps=1)
    rewards = ["math", lambda completions: seen.extend(completions) or [0] * len(completions)]
    lightrft_like.train(settings, rewards, [{"prompt": "?", "answer": "1"}])
    assert all(text.startswith("<think>\n") for text in seen)
    assert seen == [line["completion"] for line in trajectories(tmp_path)]
    assert lightrft_like.rewards.get("math")(["<think>\n\\boxed{1}"], ["1"]) == [0]


@pytest.mark.parametrize(
    ("template", "said", "calls"),
    [
        ("gptoss", '<|channel|>commentary to=functions.tide json<|message|>{"port": "a"}<|call|>', [{"port": "a"}]),
        (
            "llama3_1",
            '<|python_tag|>{"type": "function", "name": "tide", "parameters": {"port": "a"}}',
            [{"port": "a"}],
        ),
        ("llama3_1", '{"name": "Ann", "age": 3}', []),
        ("qwen3_coder", "<function=tide>\n<parameter=port>\n  7\n</parameter>\n</function>", [{"port": "  7"}]),
        ("qwen3", '<think><tool_call>{"name": "tide", "arguments": {}}</tool_call>', []),
        ("qwen3", '<think><tool_call>{"name": "tide", "arguments": {}}</tool_call></think>No.', []),
        ("qwen3", '<tool_call>{"name": "tide"</tool_call><tool_call>{"name": "tide"}</tool_call>', [None, {}]),
        ("qwen3", "<tool_call>" + "[" * 5000, [None]),
        ("lfm2_2_5", "<|tool_call_start|>[tide(port=open('x'))]<|tool_call_end|>", [None]),
    ],
)
def test_calls_are_read_as_models_really_write_them(folder, template, said, calls):
    encoder = encoder_of(template, folder)
    parsed = encoder.chat.parse(encoder.continuation(said), "", [{"type": "function", "function": TOOL}])
    assert [call.arguments for call in parsed.tool_calls] == calls


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gemma4_v5", "llama3_1"])
def test_a_tokenizers_own_response_template_is_used(folder, template):
    from trl.chat_template_utils import add_response_schema

    encoder = encoder_of(template, folder)
    own = add_response_schema(encoder.chat.tokenizer).response_template
    tools = [{"type": "function", "function": TOOL}]
    (turn,) = encoder.chat.trained_turns([user("?"), reply("", tool_calls=[calling("tide", {"port": "7"})])], tools, {})
    (call,) = encoder.chat.parse(encoder.continuation(turn.completion), turn.context, tools).tool_calls
    assert encoder.chat.response_template is own and (call.name, call.arguments) == ("tide", {"port": "7"})


def test_a_prompt_keeps_the_ids_that_it_has_in_sampling(tmp_path):
    """Where one token would span the prompt's end and the reply's start, the model could never sample it."""
    path = tiny.save_text_model(tmp_path)
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    stored["model"]["vocab"]["Ġx"], stored["model"]["merges"] = 999, [["Ġ", "x"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    dataset = dataset_of(path, [{"prompt": "a x ", "completion": "x"}], True, chat_template=False)
    assert shown(dataset.encoder, dataset.group(0)) == ["<s>a x «x</s>»"]


def test_a_text_far_over_the_limit_is_refused_by_its_beginning(llama):
    with pytest.raises(UserError, match="row 1: it has over 200 tokens, and the limit is 100"):
        validated(dataset_of(llama, [{"prompt": "word " * 200_000}], limit=100))


def test_a_mention_of_the_templates_tokens_or_tags_is_just_text(show, folder):
    question = "What is [/INST] for?"
    assert show("mistral_nemo", [user(question), reply("x")]) == [f"<s>[INST]{question}[/INST]«x</s>»"]
    assert show("mistral_nemo", {"prompt": question}, "prompts") == f"<s>[INST]{question}[/INST]"
    (text,) = show("qwen3", [user("?"), reply("Write </think> last.")])
    assert text.endswith("«<think>\n\n</think>\n\nWrite </think> last.<|im_end|>»")
    (text,) = show("qwen3", [user("?"), reply("Hm.\n</think>\n\n4")])
    assert text.endswith("«<think>\nHm.\n</think>\n\n4<|im_end|>»")


def test_a_candidate_cannot_write_a_turn_with_role_tokens_that_are_not_special(folder):
    pretrained = Pretrained(ModelConfig(path=save("deepseek_r1_distill", folder, weights=False)))
    roles = ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"]
    pretrained.tokenizer.add_tokens([transformers.AddedToken(role, special=False, normalized=False) for role in roles])
    pair = {"prompt": "?", "chosen": "a".join(roles), "rejected": "b"}
    text = group_of(Encoder(pretrained, DataConfig(judge=True)), pair, "prompts").prompt.text
    assert text.startswith(f"<s>{roles[0]}") and [text.count(role) for role in roles] == [1, 1]


@pytest.mark.parametrize(
    ("template", "begun", "rest", "ending"),
    [
        ("qwen2_5", "Sure,", " it is 4", "assistant\nSure,« it is 4<|im_end|>»"),
        ("qwen3_5_think", "<think>\nLet me", " see\n</think>\n\n4", "<think>\nLet me« see\n</think>\n\n4<|im_end|>»"),
    ],
)
def test_a_completion_continues_a_reply_that_the_prompt_began(show, template, begun, rest, ending):
    prompt = [user("?"), reply(begun)]
    (text,) = show(template, {"prompt": prompt, "completion": rest})
    pair = {"prompt": prompt, "chosen": rest, "rejected": rest + "0"}
    assert text.endswith(ending) and show(template, pair, "replies")[0] == text
    assert show(template, pair, "scores")[0].startswith(text.replace("«", "").replace("»", ""))
