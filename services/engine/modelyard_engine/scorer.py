"""Serves /classify for a sequence classifier."""

import asyncio
from concurrent.futures import Executor
from typing import Any

import torch

from modelyard_engine.api import ClassifyRequest
from modelyard_engine.model.loading import Model
from modelyard_engine.prompts import Prompts


class Scorer:
    def __init__(self, prompts: Prompts, model: Model, thread: Executor) -> None:
        self.prompts = prompts
        self._model = model
        self._thread = thread
        self.tokens_read = 0
        if hasattr(model, "score"):
            # A decoder is scored at its last token, as in vLLM. transformers would skip an end token that also pads.
            model.config.get_text_config().pad_token_id = None
            model.config.get_text_config().use_cache = False

    async def classify(self, request: ClassifyRequest) -> dict[str, Any]:
        given: Any = request.input
        inputs = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        prompts = [self.prompts.read(one, request.add_special_tokens) for one in inputs]
        data = []
        for index, prompt in enumerate(prompts):
            scores = await asyncio.wrap_future(self._thread.submit(self.score, prompt))
            self.tokens_read += len(prompt)
            probs = (self._activate(scores) if request.use_activation else scores).tolist()
            label = self._model.config.id2label.get(int(scores.argmax()))
            data.append({"index": index, "label": label, "probs": probs, "num_classes": len(probs)})
        read = sum(map(len, prompts))
        usage = {"prompt_tokens": read, "completion_tokens": 0, "total_tokens": read}
        return {"object": "list", "data": data, "usage": usage}

    @torch.inference_mode()
    def score(self, tokens: list[int]) -> torch.Tensor:
        output = self._model(input_ids=torch.tensor([tokens], device=self._model.device))
        scores: torch.Tensor = output.logits[0].float().cpu()
        if not scores.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        return scores

    def _activate(self, scores: torch.Tensor) -> torch.Tensor:
        problem = self._model.config.problem_type
        if problem == "regression":
            return scores
        return scores.sigmoid() if problem == "multi_label_classification" or len(scores) == 1 else scores.softmax(-1)
