"""An engine of your own: transformers' `generate` on a second copy of the model, one sample at a time."""

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from lightrft_like.engines import Completion, SimpleEngine


class GenerateEngine(SimpleEngine):
    def __init__(self, config, pretrained, strategy, attention="sdpa"):
        super().__init__(config, pretrained, strategy)
        self.model = AutoModelForCausalLM.from_pretrained(
            pretrained.path, dtype=self.dtype, attn_implementation=attention
        ).to(self.device)
        self.model.generation_config = GenerationConfig()  # drops the model's own settings, such as a penalty

    def load_weights(self, weights):
        tensors = self.model.state_dict()
        for name, weight in weights:
            tensors[name].copy_(weight)

    def sample(self, requests):
        return [self.complete(request) for request in requests]

    def complete(self, request):
        vocabulary = self.pretrained.vocabulary  # the model may have more ids than the tokenizer
        prompt = torch.tensor([request.prompt_ids], device=self.device)
        sampling = {"do_sample": False}
        if request.temperature > 0:
            sampling = {"do_sample": True, "temperature": request.temperature}
            sampling |= {"top_k": request.top_k, "top_p": request.top_p}
        torch.manual_seed(request.seed)
        output = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.max_new_tokens,
            eos_token_id=request.stop_token_ids,
            pad_token_id=request.stop_token_ids[0],
            suppress_tokens=list(range(vocabulary, self.model.config.vocab_size)),
            output_logits=True,
            return_dict_in_generate=True,
            **sampling,
        )
        ids = output.sequences[0, prompt.shape[1] :]
        logits = torch.cat(output.logits)[:, :vocabulary] / (request.temperature or 1)
        return Completion(ids, logits.log_softmax(-1)[range(len(ids)), ids])
