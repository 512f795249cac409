"""What a careful user writes without Modelyard: PEFT and transformers, in batches, with the same judge and sampling.

The base is loaded once, in bfloat16 where the CPU has it. Each adapter is merged, and batches hold like lengths.
"""

import copy
import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

BATCH = 32
NAMES = {"user": "User", "assistant": "Bot"}


def batches(items):
    return [items[start : start + BATCH] for start in range(0, len(items), BATCH)]


def as_judged(chat, reply):
    """In the `plain` format, which Modelyard uses for a scorer without a chat template."""
    memory = "".join(turn["content"] for turn in chat if turn["role"] == "system")
    turns = [*(turn for turn in chat if turn["role"] != "system"), {"role": "assistant", "content": reply.strip()}]
    said = "".join(f"{NAMES[turn['role']]}: {turn['content']}\n" for turn in turns)
    return f"Bot's Persona: {memory}\n####\n\n<START>\n{said}"


@torch.inference_mode()
def main(base_name, judge_name, sampling, conversations, *checkpoints):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(base_name, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(base_name, dtype=dtype)
    judge_tokenizer = AutoTokenizer.from_pretrained(judge_name)
    judge = AutoModelForSequenceClassification.from_pretrained(judge_name, dtype=dtype)
    chats = [json.loads(line)["messages"][:-1] for line in Path(conversations).read_text().splitlines()]
    chats.sort(key=lambda chat: len(tokenizer.apply_chat_template(chat)["input_ids"]))
    means = {}
    for checkpoint in checkpoints:
        model, scores = PeftModel.from_pretrained(copy.deepcopy(base), checkpoint).merge_and_unload(), []
        for batch in batches(chats):
            asked = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
            written = model.generate(**asked, do_sample=True, **json.loads(sampling))[:, asked["input_ids"].shape[1] :]
            texts = list(map(as_judged, batch, tokenizer.batch_decode(written, skip_special_tokens=True)))
            logits = judge(**judge_tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits.float()
            scores += (logits[:, 1] - logits[:, 0]).tolist()
        means[checkpoint] = sum(scores) / len(scores)
    print(json.dumps(means))


if __name__ == "__main__":
    main(*sys.argv[1:])
