"""LoRA adapters as PEFT itself writes them, and what PEFT computes with them."""


def save_adapter(base, folder, *, seed=0, strength=0.05, base_name=None, rows=None, pickled=False, **config):
    """A random adapter for the model in `base`. With `strength=0` it is untrained, and changes nothing.

    `rows` resizes the embedding first. With `task_type="SEQ_CLS"` the adapter has a head with one label.
    """
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    model = get_peft_model(_loaded(base, config["task_type"], rows, "auto"), LoraConfig(**config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                parameter.normal_(std=strength)
    model.peft_config["default"].base_model_name_or_path = base_name or str(base)
    model.save_pretrained(folder, save_embedding_layers=rows is not None, safe_serialization=not pickled)
    return folder


def peft_model(base, adapter, rows=None):
    from peft import PeftConfig, PeftModel

    task_type = PeftConfig.from_pretrained(adapter).task_type
    return PeftModel.from_pretrained(_loaded(base, task_type, rows, "float32"), adapter).eval()


def _loaded(base, task_type, rows, dtype):
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    if task_type == "SEQ_CLS":
        return AutoModelForSequenceClassification.from_pretrained(base, dtype=dtype, num_labels=1)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model
