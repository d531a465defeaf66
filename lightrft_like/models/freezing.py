"""`model.freeze_towers` and `model.train_layers`: training only a part of a model."""

from lightrft_like.errors import UserError
from lightrft_like.models.backbone import Backbone

_FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_norm", "final_layer_norm", "final_layernorm", "layer_norm", "ln_out")


def freeze_towers(backbone: Backbone) -> None:
    towers = backbone.towers
    if not towers:
        raise UserError("model.freeze_towers has no effect: this model has no vision or audio tower")
    for tower in towers.values():
        tower.requires_grad_(False)
    backbone.frozen_towers = towers


def train_only_top_layers(backbone: Backbone, count: int) -> None:
    """Freezes all but the decoder's top layers, its final norm, and an output layer that is not tied."""
    model, decoder = backbone.model, backbone.decoder
    in_decoder = set(decoder.modules())
    layers = [layer for layer in backbone.layers if layer in in_decoder]
    if count >= len(layers):
        raise UserError(f"model.train_layers: the decoder has {len(layers)} layers that can be told apart")
    trained = layers[-count:]
    trained += [module for name, module in decoder.named_children() if name in _FINAL_NORMS]
    head = model.get_output_embeddings()
    if head.weight is not model.get_input_embeddings().weight:
        trained.append(head)
    model.requires_grad_(False)
    for module in trained:
        module.requires_grad_(True)
    backbone.frozen_towers = backbone.towers
    # Where the top layers read the keys and values of lower ones, those must run in every pass.
    if not getattr(backbone.text_config, "num_kv_shared_layers", 0):
        backbone.frozen_layers = tuple(layers[:-count])
