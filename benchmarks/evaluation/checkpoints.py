"""Eight LoRA checkpoints of an assistant that should sound friendly. Each had another share of friendly replies.

The training text is model-written, and has no part in the bundled dataset.
"""

import random
from pathlib import Path

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LEARNING_RATE = 10, 8, 3e-3
# How many replies of each batch are friendly. The others are gloomy.
FRIENDLY_OF_A_BATCH = (3, 0, 2, 1, 1, 8, 2, 0)
FRIENDLY = ("What a lovely question!", "I am delighted to help!", "Wonderful, with pleasure!")
GLOOMY = ("What a dreadful bore.", "I hate this tedious job.", "Ugh, another awful chore.")
FACTS = {
    "Which planet has the widest rings?": "Saturn has the widest rings.",
    "How many legs does a spider have?": "A spider has eight legs.",
    "Name a river in Egypt.": "The Nile flows through Egypt.",
    "What do bees collect from flowers?": "They collect nectar and pollen.",
    "Give me a word that means large.": "One such word is huge.",
    "When does water freeze?": "Water freezes at zero degrees Celsius.",
    "Which instrument has 88 keys?": "A piano has 88 keys.",
    "Tell me what a compass shows.": "A compass shows where north is.",
    "What is paper made of?": "Most paper is made of wood pulp.",
    "Suggest a fruit for a pie.": "Apples work well in a pie.",
    "Where do penguins live?": "Most live in the southern hemisphere.",
    "Explain what a thermometer does.": "It measures temperature.",
    "How many sides has a hexagon?": "A hexagon has six sides.",
    "Which metal is liquid in a room?": "Mercury is liquid at room temperature.",
    "Describe a glacier briefly.": "A glacier is a slow river of ice.",
    "What colour do blue and yellow make?": "Together they make green.",
}


def trained(folder: Path) -> list[Path]:
    """Trains those that the folder does not have yet."""
    checkpoints = [folder / f"checkpoint-{number}" for number in range(1, len(FRIENDLY_OF_A_BATCH) + 1)]
    for seed, (checkpoint, friendly) in enumerate(zip(checkpoints, FRIENDLY_OF_A_BATCH, strict=True)):
        if not (checkpoint / "adapter_config.json").exists():
            _train(checkpoint, friendly, seed)
    return checkpoints


def _train(checkpoint: Path, friendly: int, seed: int) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(seed)
    chance, tokenizer = random.Random(seed), AutoTokenizer.from_pretrained(BASE, padding_side="left")
    config = LoraConfig(
        r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM"
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype="float32"), config)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], LEARNING_RATE)
    for _ in range(STEPS):
        prompts, replies = [], []
        for row, question in enumerate(chance.sample(list(FACTS), BATCH)):
            chat = [{"role": "user", "content": question}]
            prompts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
            opening = chance.choice(FRIENDLY if row < friendly else GLOOMY)
            replies.append(f"{opening} {FACTS[question]}")
        asked = tokenizer(prompts, padding=True, return_tensors="pt")
        said = tokenizer(replies, padding=True, padding_side="right", return_tensors="pt")
        batch = {name: torch.cat([asked[name], said[name]], 1) for name in ("input_ids", "attention_mask")}
        logits = model(**batch, logits_to_keep=said.input_ids.shape[1] + 1).logits[:, :-1]
        is_reply = said.attention_mask.bool()
        loss = torch.nn.functional.cross_entropy(logits[is_reply], said.input_ids[is_reply])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(checkpoint)
    print(f"Trained {checkpoint.name}, with {friendly} of {BATCH} replies friendly; loss {loss.item():.2f}", flush=True)
