"""LoRA adapters as PEFT itself writes them, and what PEFT computes with them."""


def save_adapter(base, folder, *, seed=0, strength=0.05, base_name=None, **config):
    """A random adapter for the model in `base`. With `strength=0` it is untrained, and changes nothing."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    usual = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**usual | config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                parameter.normal_(std=strength)
    model.peft_config["default"].base_model_name_or_path = base_name or str(base)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def peft_model(base, adapter):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), adapter).eval()
