"""A model that was passed from Python. It is saved, and from there on it is loaded like any other folder.

So every strategy and engine, the reference model, a resume and an export all work with it, and the caller's object
never trains.
"""

import copy
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from lightrft_like.config import ModelConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.errors import UserError, first_line
from lightrft_like.runs.folder import RunFolder
from lightrft_like.runs.model_fingerprints import model_fingerprints, refuse_other_model
from lightrft_like.runs.results import publish_result, start_draft
from lightrft_like.runs.state import DamagedCheckpoint, list_checkpoints

log = logging.getLogger(__name__)
# The classes that a saved folder can name: transformers' own, and those that it has loaded as remote code.
_LOADABLE_PACKAGES = ("transformers", "transformers_modules")


@dataclass(frozen=True)
class ModelInMemory:
    model: Any
    processing_class: Any  # its tokenizer or processor; None for that of the folder which it was loaded from

    def __post_init__(self) -> None:
        _check_model(self.model)
        accepted = transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin | None
        if not isinstance(self.processing_class, accepted):
            kind = type(self.processing_class).__name__
            raise UserError(f"processing_class: expected a tokenizer or a processor of transformers, not a {kind}")

    def save(self, folder: Path) -> None:
        processor = self._original_processor() if self.processing_class is None else self.processing_class
        # Saving writes to the model's settings, so it gets copies of them. The weights are shared.
        model = copy.copy(self.model)
        model.config = copy.deepcopy(self.model.config)
        # Many published generation settings fail the validation that saving applies; they are written as they came.
        model.generation_config = transformers.GenerationConfig()
        model.save_pretrained(folder)
        if self.model.can_generate():
            self.model.generation_config.to_json_file(folder / transformers.utils.GENERATION_CONFIG_NAME)
        processor.save_pretrained(folder)

    def store_as_base(self, config: ModelConfig, run: RunFolder) -> None:
        """Save it at `config.path`. A run that has trained keeps its base, and refuses any other model."""
        folder = Path(config.path).expanduser()
        checkpoints = list_checkpoints(run.checkpoints)
        has_trained = bool(checkpoints) or run.model.exists()
        draft = start_draft(folder)
        try:
            self.save(draft)
            if checkpoints:
                _refuse_other_base(config.model_copy(update={"path": str(draft)}), checkpoints)
            if not has_trained or not folder.is_dir():
                publish_result(folder, "a model that was passed from Python")
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        frozen = [name for name, parameter in self.model.named_parameters() if not parameter.requires_grad]
        if frozen and any(parameter.requires_grad for parameter in self.model.parameters()):
            log.warning(
                "requires_grad=False has no effect, as on %s. To train a part of the model, "
                "set model.train_layers, model.freeze_towers or model.lora_rank.",
                frozen[0],
            )

    def _original_processor(self) -> Any:
        if not self.model.name_or_path:
            raise UserError("processing_class is required, since the model was not loaded from a folder or a hub id")
        try:
            return Pretrained(ModelConfig(path=self.model.name_or_path)).processor
        except UserError as error:
            raise UserError(f"processing_class is required; {first_line(error)}") from error


def _check_model(model: Any) -> None:
    if hasattr(model, "peft_config"):
        raise UserError(
            "model: it has a PEFT adapter. To train that adapter on, save it and name its folder as model.adapter, "
            "beside the base model. To train a new one, set model.lora_rank. Or pass model.merge_and_unload()."
        )
    kind = type(model)
    if not isinstance(model, transformers.PreTrainedModel):
        raise UserError(f"model: expected a transformers model, a folder or a hub id, not a {kind.__name__}")
    if kind.__module__.partition(".")[0] not in _LOADABLE_PACKAGES:
        raise UserError(
            f"model: the model is saved and loaded again, which would lose the code of your class {kind.__name__}. "
            "Save it with register_for_auto_class, and give its folder, with model.trust_remote_code."
        )
    if getattr(model, "is_quantized", False):
        raise UserError("model: its weights are quantized; pass the unquantized model, and set model.load_in_4bit")


def _refuse_other_base(config: ModelConfig, checkpoints: list[Path]) -> None:
    pretrained = Pretrained(config)
    fingerprints = model_fingerprints(config, pretrained)
    remedy = "pass the model that the run began with, or use a new folder"
    for checkpoint in reversed(checkpoints):
        with suppress(DamagedCheckpoint):  # the damage is reported when a checkpoint is chosen
            refuse_other_model(fingerprints, pretrained, checkpoint, remedy)
            return
