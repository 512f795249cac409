"""Checkpoints whose replies can be read back as tokens, and what transformers makes of them."""

import json

import torch
import transformers
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.models import SPECIAL_TOKENS, TINY, edit_json, tiny_llama

PROMPT = [17, 230, 45, 99, 301, 17, 412, 8, 150, 77, 260, 33]
ENDING_PROMPT = [40, 41, 42]
"""Its greedy reply reaches an end token that only generation_config.json names."""
# With the usual 0.02, a random model's next token hardly depends on anything but the last one.
LIVELY = {"initializer_range": 0.15}
SMALL = TINY | LIVELY | {"num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
LLAVA = {"text_config": SMALL | {"model_type": "llama"}, "vision_config": VISION, "image_token_index": 511}
_GEMMA_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "head_dim": 32}
GEMMA3 = {"text_config": SMALL | _GEMMA_LAYERS, "vision_config": VISION, "mm_tokens_per_image": 4}


def word_model(folder):
    """Token 17 is the text ` w17`. Its generation_config.json has sampling settings that no engine may apply."""
    tiny_llama(folder, num_key_value_heads=2, **LIVELY)
    words = SPECIAL_TOKENS + [f"▁w{token}" for token in range(len(SPECIAL_TOKENS), TINY["vocab_size"])]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, SPECIAL_TOKENS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    end = Reference(folder).greedy(ENDING_PROMPT, 4)[-1]
    unwanted = {"do_sample": True, "top_k": 1, "repetition_penalty": 2.0, "max_new_tokens": 2}
    edit_json(folder / "generation_config.json", eos_token_id=[TINY["eos_token_id"], end], **unwanted)
    return folder


def text_of(tokens):
    return "".join(f" w{token}" for token in tokens if token >= len(SPECIAL_TOKENS))


def tokens_of(text):
    return [int(word.removeprefix("w")) for word in text.split()]


def end_tokens_of(folder):
    return json.loads((folder / "generation_config.json").read_text())["eos_token_id"]


def quantize(
    source,
    folder,
    scheme,
    ignore=("re:.*lm_head", "re:.*embed.*", "re:.*gate$", "re:.*vis(ion|ual).*", "re:.*projector.*"),
):
    from llmcompressor import model_free_ptq

    model_free_ptq(source, folder, scheme=scheme, ignore=list(ignore), device="cpu")
    return folder


class Reference:
    """transformers, in float32 and without a cache. An adapter is applied by PEFT."""

    def __init__(self, folder, auto_class=transformers.AutoModelForCausalLM, adapter=None):
        self.model = auto_class.from_pretrained(folder, dtype=torch.float32).eval()
        if adapter:
            self.model = PeftModel.from_pretrained(self.model, adapter).eval()

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]

    def next_probabilities(self, tokens, temperature=1):
        return (self.logits(tokens)[-1] / temperature).softmax(-1)

    def logprobs(self, prompt, reply):
        rows = self.logits(prompt + reply)[len(prompt) - 1 :].log_softmax(-1)
        return [float(row[token]) for row, token in zip(rows, reply, strict=False)]

    def greedy(self, prompt, count, adjust=lambda logits, reply: logits):
        reply = []
        for _ in range(count):
            reply.append(int(adjust(self.logits(prompt + reply)[-1], reply).argmax()))
        return reply
