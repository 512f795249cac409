"""Previews, presets and reasoning on the command line."""

import json

from tests.support.models import tiny_reasoner

MESSAGES = [
    {"role": "assistant", "content": "I speak first. \x1b[1m"},
    {"role": "user", "content": "Café?"},
    {"role": "system", "content": "A late rule."},
]


def test_a_preview_is_the_prompt_of_transformers_before_and_after_submitting(shell, hub, orders, tmp_path):
    from transformers import AutoTokenizer

    folder, chat = tiny_reasoner(tmp_path / "model", seed=8), tmp_path / "chat.json"
    hub.add("test/previewed", folder)
    chat.write_text(json.dumps({"model": "any", "messages": MESSAGES}), "utf-16")
    reference = AutoTokenizer.from_pretrained(folder)
    options = {"add_generation_prompt": True, "enable_thinking": False}
    text = reference.apply_chat_template(MESSAGES, tokenize=False, **options)
    tokens = reference.apply_chat_template(MESSAGES, **options)["input_ids"]

    recipe, downloads = ("--preset", "api", "--set", "chat_template_kwargs.enable_thinking=false"), len(hub.downloads)
    before = shell("preview", "test/previewed", chat, *recipe)
    assert (before.stdout, before.stderr) == (text, f"Ignored in the chat: model\n{len(tokens)} tokens\n")
    assert len(hub.downloads) == downloads
    name = shell("submit", "test/previewed", *recipe, "--wait").stdout.strip()
    assert shell.json("preview", name, chat) == {"model_input": text, "tokens": tokens, "dropped_input_tokens": 0}
    assert "its recipe is fixed" in shell("preview", name, chat, "--formatter", "plain", status=2).stderr
    assert "repo_not_found" in shell("preview", "test/absent", chat, status=1).stderr

    # What `status` prints is a submission with the same prompt.
    status = shell("status", name).stdout
    assert {"prompt_format: chat_template", "preset: api", "best_of: 1"} <= set(status.splitlines())
    assert shell("preview", "-", chat, input=status).stdout == text


def test_the_chat_command_keeps_reasoning_apart_and_says_what_was_cut(shell, hub, orders, tmp_path):
    hub.add("test/reasons", tiny_reasoner(tmp_path, seed=9))
    assert "it reasons before it answers" in shell("inspect", "test/reasons").stdout
    orders.give("test-reasons_v1", "say", "<think>\nfirst\nsecond\n</think>\n\nthe answer")
    name = shell.client.submit({"model_repo": "test/reasons", "generation_params": {"max_input_tokens": 100}})
    shell.until(name, status="deployed")
    talk = shell("chat", name, input=f"one\ntwo\n/prompt\n{'long ' * 200}\n")
    assert talk.stdout == "the answer\n" * 3
    assert talk.stderr.count("Reasoning:\n  | first\n  | second\n") == 3
    assert "assistant\nthe answer<|im_end|>" in talk.stderr
    assert talk.stderr.count("which did not fit") == 1
