"""One test per assumption about peft's layers, so that an upgrade that breaks one fails by name."""

import copy
import re

import peft
import pytest
import torch
from torch import nn

from lightrft_like import peft_internals as internals

STATES = torch.linspace(-1, 2, 12).view(3, 4)


def adapted(**settings):
    """Layer 0 has an adapter that is not zero, layer 1 is trained as a copy, and layer 2 is untouched."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(5, 2))
    originals = list(model)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["0"], modules_to_save=["1"], **settings)
    wrapper = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model, originals, wrapper


def test_base_layer_and_original_module_hold_the_wrapped_layer():
    model, originals, _ = adapted()
    assert [internals.base_layer(layer) for layer in model] == originals


def test_lora_a_marks_a_layer_with_an_adapter():
    assert [internals.has_lora(layer) for layer in adapted()[0]] == [True, False, False]


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_lora_variant_and_lora_bias_mark_what_is_not_plain_lora(settings):
    assert internals.has_plain_lora(adapted(**settings)[0][0]) == (not settings)


def test_modules_to_save_shows_the_weight_of_its_copy():
    model, _, _ = adapted()
    assert [internals.is_trained_copy(layer) for layer in model] == [False, True, False]
    states = torch.ones(2, 5)
    torch.testing.assert_close(nn.functional.linear(states, model[1].weight, model[1].bias), model[1](states))


def test_lora_a_lora_b_and_scaling_give_the_adapters_output():
    model, originals, _ = adapted()
    low_rank_states, lora_b = internals.lora_factors(model[0], STATES)
    torch.testing.assert_close(originals[0](STATES) + low_rank_states @ lora_b.T, model[0](STATES))


def test_get_delta_weight_gives_the_adapters_output():
    model, originals, _ = adapted()
    torch.testing.assert_close(originals[0](STATES) + STATES @ internals.lora_delta(model[0]).T, model[0](STATES))


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}])
def test_parameter_names_and_merge_give_the_model_that_peft_unloads(settings):
    model, _, wrapper = adapted(**settings)
    before = copy.deepcopy(model.state_dict())
    names = {name: internals.stock_name(name) for name, _ in model.named_parameters()}
    merged = {stock: internals.merged_tensor(model, name) for name, stock in names.items() if stock}
    assert all(re.search(internals.WRAPPER_PARTS, name) for name, stock in names.items() if stock != name)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(merged, dict(copy.deepcopy(wrapper).merge_and_unload().named_parameters()))
