"""Ways to train an adapter with PEFT on tiny models. The live PeftModel is the reference for what must be served."""

from dataclasses import dataclass, field
from random import Random

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer

from tests.support.models import edit_json, load_weights, save_tokenizer, save_weights, tiny_model

ROWS, GROWN, SHRUNK = 448, 456, 416
"""Sizes of the vocabulary. The tokenizer has fewer tokens than any of them."""
_ENDS = {"vocab_size": ROWS, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1}
_DENSE = _ENDS | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
_DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
_MOE = _DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LOCAL_MOE = _DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_TOWER |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
_LLAMA4_TOWER = _TOWER | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@dataclass(frozen=True)
class Family:
    architecture: str
    config: dict
    layers: list = field(default_factory=lambda: SEVEN)
    embedding: str = "embed_tokens"
    trained_as: str = "AutoModelForCausalLM"
    has_experts: bool = False
    stacks_experts: bool = False
    """Its files hold one tensor for all experts, although transformers would write one for each."""
    scores: bool = False
    attaches: bool = False


def _multimodal(architecture, text, vision, **fields):
    return Family(architecture, {"text_config": text, "vision_config": vision}, **fields)


_WHOLE = {"trained_as": "AutoModelForImageTextToText"}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _DENSE, scores=True, attaches=True),
    "qwen2": Family("Qwen2ForCausalLM", _DENSE, scores=True, attaches=True),
    "gemma2": Family("Gemma2ForCausalLM", _DENSE, attaches=True),
    "gemma3": Family("Gemma3ForCausalLM", _DENSE, attaches=True),
    "phi": Family("PhiForCausalLM", _DENSE, ["q_proj", "dense", "fc1", "fc2"]),
    "gpt2": Family("GPT2LMHeadModel", _ENDS | {"n_embd": 32, "n_layer": 2, "n_head": 4}, ["c_attn", "c_proj"], "wte"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _MOE, has_experts=True, scores=True),
    "square experts": Family("Qwen3MoeForCausalLM", _MOE | {"moe_intermediate_size": 16}, has_experts=True),
    "stacked experts": Family("Qwen3MoeForCausalLM", _MOE, has_experts=True, stacks_experts=True),
    "mixtral": Family("MixtralForCausalLM", _LOCAL_MOE, ["q_proj", "gate", "w1", "w2", "w3"], has_experts=True),
    "gpt_oss": Family("GptOssForCausalLM", _LOCAL_MOE | {"intermediate_size": 32}, SEVEN[:4], has_experts=True),
    "qwen3_5 as text": _multimodal("Qwen3_5ForConditionalGeneration", _DENSE | _HYBRID, _QWEN_TOWER),
    "qwen3_5": _multimodal("Qwen3_5ForConditionalGeneration", _DENSE | _HYBRID, _QWEN_TOWER, **_WHOLE),
    "qwen3_5_moe as text": _multimodal(
        "Qwen3_5MoeForConditionalGeneration",
        _MOE | _HYBRID | {"shared_expert_intermediate_size": 16},
        _QWEN_TOWER,
        has_experts=True,
    ),
    "qwen3_vl_moe": _multimodal(
        "Qwen3VLMoeForConditionalGeneration", _MOE | _MROPE, _QWEN_TOWER, has_experts=True, **_WHOLE
    ),
    "gemma3 with vision": _multimodal("Gemma3ForConditionalGeneration", _DENSE, _TOWER),
    "llama4 as text": _multimodal(
        "Llama4ForConditionalGeneration", _LOCAL_MOE | {"intermediate_size_mlp": 48}, _LLAMA4_TOWER
    ),
}


@dataclass(frozen=True)
class Training:
    family: str = "llama"
    tied: bool = False
    options: dict = field(default_factory=dict)
    rows: int = ROWS
    edits_rows: bool = False
    """Some rows of the embedding are set before training, as is usual for a base's reserved tokens."""
    saves_embeddings: bool | str = "auto"
    pickled: bool = False
    stores_head: bool = False
    """The base's files hold its head, although that is tied."""

    @property
    def scores(self):
        return self.options.get("task_type") == "SEQ_CLS"

    def save_base(self, folder):
        family, tying = FAMILIES[self.family], {"tie_word_embeddings": self.tied}
        text = {"text_config": family.config["text_config"] | tying} if "text_config" in family.config else {}
        tiny_model(folder, family.architecture, dtype="float32", **family.config | tying | text)
        weights = load_weights(folder)
        if family.stacks_experts or self.stores_head:
            state = getattr(transformers, family.architecture).from_pretrained(folder).state_dict()
            weights = state if family.stacks_experts else weights
            weights = {name: value for name, value in weights.items() if not (self.tied and name == "lm_head.weight")}
            weights |= {name: value.clone() for name, value in state.items() if self.stores_head and "lm_head" in name}
        # transformers starts biases, and the experts of some models, at zero.
        save_weights(folder, {name: v if v.any() else 0.1 * torch.randn_like(v) for name, v in weights.items()}, 2)
        return folder

    def run(self, base, folder, base_name=None):
        """Saves the adapter, and returns the model that was trained."""
        options = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
        model = self._prepared(base, seed=0)
        if self.edits_rows:
            model.get_input_embeddings().weight.data[5:8] *= -1
        model = get_peft_model(model, LoraConfig(**options | self.options))
        with torch.no_grad():
            for weight in model.parameters():
                if weight.requires_grad:
                    weight += 0.05 * torch.randn_like(weight)
        model.save_pretrained(folder, save_embedding_layers=self.saves_embeddings, safe_serialization=not self.pickled)
        if self.rows > ROWS:
            save_tokenizer(folder)
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            tokenizer.add_tokens([f"<new{number}>" for number in range(tokenizer.get_vocab_size(), self.rows)])
            tokenizer.save(str(folder / "tokenizer.json"))
        if base_name:
            edit_json(folder / "adapter_config.json", base_model_name_or_path=base_name)
        return model.eval()

    def reload(self, base, folder):
        """What PEFT itself makes of the files. New rows that were not saved get other random values."""
        return PeftModel.from_pretrained(self._prepared(base, seed=1), folder).eval()

    def _prepared(self, base, seed):
        torch.manual_seed(seed)
        if self.scores:
            model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=2)
        else:
            model = getattr(transformers, FAMILIES[self.family].trained_as).from_pretrained(base)
        if self.rows != ROWS:
            model.resize_token_embeddings(self.rows, mean_resizing=False)
            # They are random after transformers' usual, slower way of resizing.
            if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
                bias.data[ROWS:].normal_()
        return model

    @torch.no_grad()
    def logits(self, model):
        return model(input_ids=torch.tensor([[5, 300, self.rows - 1, 17, self.rows - 8, 399, 41]])).logits

    def served_logits(self, artifact):
        config = transformers.AutoConfig.from_pretrained(artifact)
        model, faults = getattr(transformers, config.architectures[0]).from_pretrained(
            artifact, output_loading_info=True
        )
        assert not any(faults.values()), faults
        # An adapter need not show that the base's spare rows were cut off. They belong to no token.
        return self.logits(model)[..., : self.rows]


def draw(random: Random) -> Training:
    """PEFT itself rejects some of these."""

    def sometimes(chance):
        return random.random() < chance

    def some_of(names):
        return random.sample(names, random.randint(1, len(names)))

    name = random.choice([*FAMILIES, "llama", "llama", "qwen2"])
    family, tied = FAMILIES[name], sometimes(0.6)
    rows = random.choice([ROWS, ROWS, GROWN, GROWN, SHRUNK])
    layers = random.choice([family.layers, some_of(family.layers), "all-linear", rf".*\.1\..*{family.layers[0]}"])
    options = {"r": random.choice([1, 2, 4]), "lora_alpha": random.choice([2, 8, 5.5]), "target_modules": layers}
    sides = [family.embedding, "lm_head"]
    if family.scores and sometimes(0.2):
        options["task_type"], sides = "SEQ_CLS", sides[:1]
    ways = {side: random.choice(["frozen", "frozen", "lora", "copy", "tokens"]) for side in sides}
    if sometimes(0.5 if family.attaches else 0.1):
        ways, rows = {}, ROWS
    by_way = {way: [side for side in ways if ways[side] == way] for way in ("lora", "copy", "tokens")}
    if by_way["lora"]:
        options["target_modules"] = (layers if isinstance(layers, list) else family.layers) + by_way["lora"]
    if copies := by_way["copy"] + sometimes(0.15) * [random.choice(["norm", "ln_f", "0.mlp", "1.mlp.experts"])]:
        options["modules_to_save"] = copies
    if by_way["tokens"]:
        last = list(range(rows - 8, rows))
        ids = {side: random.choice([last, last, [*last[::-1], 5], [17, 300]]) for side in by_way["tokens"]}
        is_list = list(ids) == sides[:1] and sometimes(0.7)
        options["trainable_token_indices"] = ids[family.embedding] if is_list else ids
    if family.has_experts and sometimes(0.6):
        options["target_parameters"] = random.choice([EXPERTS, some_of(EXPERTS), ["1.mlp.experts.down_proj"]])
    elif sometimes(0.05):
        options["target_parameters"] = [f"{family.layers[1]}.weight"]

    pattern = random.choice([family.layers[0], rf"1\..*{family.layers[-1]}", "down_proj", *sides])
    inits = ["gaussian", False, "orthogonal", "mica", "nora", "pissa", "olora"]
    for chance, option in [
        (0.3, {"ensure_weight_tying": True}),
        (0.2, {"use_rslora": True}),
        (0.12, {"use_dora": True}),
        (0.2, {"rank_pattern": {pattern: 6}}),
        (0.2, {"alpha_pattern": {pattern: 3}}),
        (0.15, {"bias": random.choice(["all", "lora_only"])}),
        (0.1, {"layers_to_transform": [1]}),
        (0.1, {"lora_dropout": 0.1}),
        (0.15, {"init_lora_weights": random.choice(inits)}),
        (0.02, {"lora_bias": True}),
        (0.06, {random.choice(["velora_config", "monteclora_config", "kasa_config"]): {}}),
    ]:
        options |= option if sometimes(chance) else {}
    saves = random.choice(["auto", "auto", "auto", True, False])
    # Edited rows are lost without a trace unless PEFT saves them.
    edits = saves is True and ways.get("lm_head") != "lora" and sometimes(0.7) and "layers_to_transform" not in options
    return Training(name, tied, options, rows, edits, saves, sometimes(0.1), tied and sometimes(0.2))
