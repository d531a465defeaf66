"""One test per private name of transformers that we use, so that an upgrade that changes one fails by name."""

import tiny
import torch
import transformers
from helpers import stock_model
from safetensors.torch import load_file

from lightrft_like import transformers_internals as internals


def test_attn_implementation_names_the_function_that_layers_call(llama):
    model, calls = stock_model(llama), []
    assert internals.attention_implementation(model.config) == "eager"

    def counting(module, query, *args, **kwargs):
        calls.append(module.layer_idx)
        return query.transpose(1, 2), None

    transformers.AttentionInterface.register("counting", counting)
    internals.set_attention_implementation(model.config, "counting")
    model(torch.tensor([[1, 2]]))
    assert calls == [0, 1]


def test_from_config_builds_auto_classes_and_concrete_ones(llama):
    for model_class in (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM):
        config = transformers.AutoConfig.from_pretrained(llama)
        model = internals.model_from_config(model_class, config, False, dtype=torch.bfloat16)
        assert type(model) is transformers.LlamaForCausalLM and model.dtype == torch.bfloat16


def test_raise_exceptions_for_missing_entries_makes_a_file_optional(llama):
    assert internals.optional_file(llama, "config.json") == f"{llama}/config.json"
    assert internals.optional_file(llama, "absent.json") is None


def test_weight_conversions_are_reverted_to_the_layout_of_a_checkpoint(tmp_path):
    config = transformers.MixtralConfig(**tiny._SIZES, num_local_experts=2, num_experts_per_tok=1)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    stored, model = load_file(tmp_path / "model.safetensors"), stock_model(tmp_path)
    recorded = model._weight_conversions
    assert recorded and model.state_dict().keys() != stored.keys()  # the model fuses its experts
    torch.testing.assert_close(internals.checkpoint_layout(model, model.state_dict()), stored)
    assert model._weight_conversions is recorded
