"""The native engine: its distribution, its log-probs and its stopping."""

import pytest
import tiny
import torch
from helpers import actor_of, engine_of, generate, random_groups, stock_distribution, stock_logprobs, stock_model

from lightrft_like.config import ModelConfig, RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Group, Prompt
from lightrft_like.engines.base import Request
from lightrft_like.engines.sampling import Sample, Sampler

PROMPTS = [group.prompt for group in random_groups([(3, []), (8, []), (1, []), (17, []), (5, [])])]
MANY_STOPS = list("abcdefghijklmnopqrstuvwxyz0123")  # so that responses end at scattered times


@pytest.fixture(autouse=True, params=["kernels", pytest.param("torch", marks=pytest.mark.full)])
def either_implementation(request):
    """Every test here runs with the CPU kernels, and in the full suite also on the torch code that GPUs use."""
    if request.param == "torch":
        request.getfixturevalue("without_cpu_kernels")


def assert_logprobs_equal_stock(path, prompts, results, temperature=1.0):
    stock = stock_model(path)
    for prompt, rollouts in zip(prompts, results, strict=True):
        for rollout in rollouts:
            expected = stock_logprobs(stock, prompt.ids, rollout.ids, temperature)
            assert torch.allclose(rollout.sampler_logprobs, expected, atol=2e-4)


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_logprobs_equal_stock_at_the_sampling_temperature(text_model, name):
    # A longrope model changes its earlier positions when a sequence passes 16 tokens, which no cache can follow.
    prompts = [p for p in PROMPTS if len(p.ids) != 8] if name == "phi3-longrope" else PROMPTS
    results = generate(text_model(name), prompts, temperature=0.7, max_new_tokens=10, stop=MANY_STOPS)
    assert len({len(rollout.ids) for rollouts in results for rollout in rollouts}) > 2
    assert_logprobs_equal_stock(text_model(name), prompts, results, 0.7)


@pytest.mark.parametrize(
    ("name", "kernels_off"),
    [("llama-tied", False), ("llama-tied", True), ("gemma2-softcap", True), ("gpt-oss-sinks", True)],
)
def test_continuous_batching_with_and_without_the_cpu_kernels(tmp_path, request, name, kernels_off):
    if kernels_off:
        request.getfixturevalue("without_cpu_kernels")
    path = tiny.save_text_model(tmp_path, name, head_dim=16)  # a size that the attention kernel takes
    results = generate(path, PROMPTS, max_new_tokens=20, stop=MANY_STOPS, cache_gb=1e-4)
    assert_logprobs_equal_stock(path, PROMPTS, results)


@pytest.mark.parametrize(("name", "size"), [("llama-tied", "hidden_size"), ("gpt2-learned-positions", "n_embd")])
def test_packed_projections_follow_the_current_weights(tmp_path, name, size):
    path = tiny.save_text_model(tmp_path, name, random=False, **{size: 256})
    engine, learner = engine_of(path, max_new_tokens=16)
    for seed in range(2):
        with engine.awake(learner):
            (rollouts,) = engine.generate([Request(PROMPTS[1], [(0,), (1,)], 1.0)])
        expected = learner([Group(PROMPTS[1], rollouts)])[0]
        assert torch.allclose(torch.cat([r.sampler_logprobs for r in rollouts]), expected, atol=1e-3)
        tiny.randomise(learner.module, seed)


def test_samples_depend_on_their_seed_and_not_on_the_batch_or_the_cache_size(llama):
    def ids(prompts, **settings):
        return [[r.ids for r in rs] for rs in generate(llama, prompts, max_new_tokens=20, stop=MANY_STOPS, **settings)]

    together = ids(PROMPTS)
    assert together == ids(PROMPTS[::-1])[::-1] == [ids([prompt])[0] for prompt in PROMPTS]
    assert together == ids(PROMPTS, cache_gb=1e-9) == ids(PROMPTS, cache_gb=5e-5)
    assert together == ids(PROMPTS, actor=actor_of(llama, attention="plain"))


def test_waiting_samples_take_the_rows_of_finished_ones(llama):
    actor, widths = actor_of(llama), []
    actor.backbone.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    results = generate(llama, PROMPTS, actor=actor, max_new_tokens=20, stop=MANY_STOPS, cache_gb=5e-5)
    decoded = sum(len(rollout.ids) - 1 for rollouts in results for rollout in rollouts)
    assert sum(widths) == 1 + sum(len(prompt.ids) for prompt in PROMPTS) + decoded  # 1: measuring a token's size
    assert_logprobs_equal_stock(llama, PROMPTS, results)


def test_requests_can_join_while_others_run(llama):
    engine, learner = engine_of(llama, max_new_tokens=12, stop=MANY_STOPS)
    requests = [Request(prompt, [(i, m) for m in range(i + 1)], 1.0) for i, prompt in enumerate(PROMPTS)]
    with engine.awake(learner):
        engine.submit(requests[:3])
        done = engine.collect()
        engine.submit(requests[3:])
        while finished := engine.collect():
            done |= finished
    assert_logprobs_equal_stock(llama, PROMPTS, [done[request] for request in requests])


@pytest.mark.parametrize("attention", ["shared", "plain"])
def test_draws_fit_the_plain_softmax_whatever_the_checkpoint_asks_for(tmp_path, attention):
    asks = {"do_sample": True, "top_k": 1, "top_p": 0.001, "repetition_penalty": 1.3, "temperature": 0.1}
    path = tiny.save_text_model(tmp_path, generation=asks)
    (rollouts,) = generate(path, PROMPTS[:1], 10_000, actor_of(path, attention=attention), max_new_tokens=1)
    expected = 10_000 * stock_distribution(stock_model(path), PROMPTS[0].ids, [0])[0].exp()
    counts = torch.bincount(torch.tensor([r.ids[0] for r in rollouts]), minlength=len(expected))
    freedom = len(expected) - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({"top_k": 2}, 2), ({"top_p": 0.75}, 2), ({"top_p": 0.4}, 1), ({"top_k": 2, "top_p": 0.6}, 1)],
)
def test_truncation_narrows_the_draw_and_leaves_the_logprob(llama, settings, kept):
    sampler = Sampler(RolloutConfig(**settings), Pretrained(ModelConfig(path=llama)))
    request, probabilities = Request(Prompt([1]), [(i,) for i in range(2000)], 1.0), torch.tensor([0.2, 0.3, 0.5])
    samples = [Sample(request, member) for member in range(2000)]
    sampler.extend(samples, probabilities.log().repeat(2000, 1))
    assert {sample.ids[0] for sample in samples} == set(range(3 - kept, 3))
    assert sum(s.ids == [2] for s in samples) / 2000 == pytest.approx(
        0.5 / probabilities[-kept:].sum().item(), abs=0.03
    )
    assert all(s.logprobs[0] == pytest.approx(probabilities[s.ids[0]].log().item()) for s in samples)


def test_in_bf16_large_attention_scores_do_not_part_the_engine_from_the_trainer(tmp_path):
    path = tiny.save_text_model(tmp_path, attention_bias=True)
    actor = actor_of(path)
    for name in ("q_proj", "k_proj"):
        getattr(actor.backbone.layers[0].self_attn, name).bias.data[3::8] = 100
    engine, learner = engine_of(path, actor, max_new_tokens=12)
    engine.strategy.dtype = torch.bfloat16
    with engine.awake(learner):
        (rollouts,) = engine.generate([Request(PROMPTS[1], [(i,) for i in range(8)], 1.0)])
    sampled = torch.cat([rollout.sampler_logprobs for rollout in rollouts])
    assert (learner([Group(PROMPTS[1], rollouts)])[0] - sampled).abs().mean() < 0.03


def test_greedy_decoding_equals_generate(llama):
    ((rollout,),) = generate(llama, PROMPTS[1:2], 1, temperature=0.0, max_new_tokens=12)
    expected = stock_model(llama).generate(torch.tensor([PROMPTS[1].ids]), do_sample=False, max_new_tokens=12)
    assert PROMPTS[1].ids + rollout.ids == expected[0].tolist()


@pytest.mark.parametrize(
    ("script", "kept", "reason"),
    [("a</s>b", "a</s>", "stop"), ("a<|end|>b", "a<|end|>", "stop"), ("xé!y", "xé!", "stop"),
     ("abcdefg", "abcde", "length"), ("abcd</s>", "abcd</s>", "stop")],
)  # fmt: skip
def test_a_response_ends_at_any_eos_a_stop_string_or_the_limit(llama, script, kept, reason):
    tokenizer, actor = tiny.make_tokenizer(), actor_of(llama)
    tokens = iter(tokenizer.encode(script, add_special_tokens=False))
    logits = lambda _: torch.nn.functional.one_hot(torch.tensor([next(tokens)]), len(tokenizer)) * 99.0  # noqa: E731
    actor.logits = logits
    ((rollout,),) = generate(llama, PROMPTS[:1], 1, actor, max_new_tokens=5, stop="é!")
    assert (tokenizer.decode(rollout.ids), rollout.finish_reason) == (kept, reason)
    assert rollout.num_trained_tokens == len(rollout.ids)


def test_ids_beyond_the_tokenizer_are_neither_sampled_nor_normalised_over(tmp_path):
    actor = actor_of(path := tiny.save_text_model(tmp_path, "phi-head-bias", vocab_size=320))
    actor.backbone.model.lm_head.bias.data[300] = 50
    (rollouts,) = generate(path, PROMPTS[:1], 8, actor, max_new_tokens=4)
    assert max(max(rollout.ids) for rollout in rollouts) < len(tiny.make_tokenizer())
    sampled = torch.cat([rollout.sampler_logprobs for rollout in rollouts])
    assert torch.allclose(actor([Group(PROMPTS[0], rollouts)])[0], sampled, atol=1e-4)
