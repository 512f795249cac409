"""Fidelity as transformers computes it: from the whole distributions, and with no engine or estimate in between."""


def as_served(artifact):
    """An artifact's weights in float32. Like the built-in engine, it does not quantize activations."""
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    config = CompressedTensorsConfig(dequantize=True)
    stored = AutoModelForCausalLM.from_pretrained(artifact, dtype="float32", quantization_config=config)
    plain = AutoModelForCausalLM.from_config(stored.config, dtype="float32")
    weights = stored.state_dict()
    plain.load_state_dict({name: weights[name] for name in plain.state_dict()})
    return plain.eval()


def exact_fidelity(source, served, tokenizer, conversations):
    """The figures for each of the served models, over the last reply of each conversation."""
    import torch

    found = {name: [] for name in served}
    for *chat, reply in conversations:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        before, whole = tokenizer([prompt, prompt + reply["content"]], add_special_tokens=False).input_ids
        shared = next(
            (n for n, (one, other) in enumerate(zip(before, whole, strict=False)) if one != other), len(before)
        )
        own = torch.tensor(whole[shared:])[:, None]
        with torch.no_grad():
            p, *others = (
                model(input_ids=torch.tensor([whole]), logits_to_keep=len(own) + 1).logits[0, :-1].log_softmax(-1)
                for model in (source, *served.values())
            )
        for name, q in zip(served, others, strict=True):
            rows = ((p.exp() * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1), (p - q).gather(1, own)[:, 0])
            found[name].append(torch.stack(rows))
    return {name: _figures(*torch.cat(rows, dim=1)) for name, rows in found.items()}


def _figures(divergence, has_same_top, loss):
    return {
        "kl_mean": divergence.mean().item(),
        "kl_p99": divergence.quantile(0.99).item(),
        "same_top_token": has_same_top.mean().item(),
        "perplexity_ratio": loss.mean().exp().item(),
        "tokens": len(loss),
    }
