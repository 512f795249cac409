"""Stands in for vLLM where a test needs an engine to misbehave. Files named `<engine id>.<order>` give orders.

slow: do not listen yet.  crash: print the file and exit.  fail: answer that many chats with a 500.
hang: do not answer chats.  broken: answer everything with a 500.
crowded: `N SECONDS`, which a chat takes when more than N are in flight.  deaf: refuse `prompt_logprobs`.
say: the text of every candidate.  scores: the JSON list that /classify gives, plus one for each further input.
takes: the seconds that each chat takes.  stuck: the pid of a replica that answers only GETs, and makes no progress.
busy: keep even the deployer's probe waiting, but show progress.  forget: lose all adapters, once.
tilt: by how much `prompt_logprobs` favours the odd ones among its alternatives, if 20 or more are asked for.
output: what it prints when it starts.  unmetered: have no /metrics.  working: show progress, as if for other requests.
write: JSON with the tokens of every candidate, as [id, text], under `free` and, for a request with a schema, `grammar`.
Its `rival` is the id of a likelier token.
An adapter behaves as `scripted` in its config says: works, ignored, refused, crashes, or crashes in chats.
"""

import argparse
import json
import math
import os
import select
import shlex
import sys
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Orders:
    """The test's side."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.command = shlex.join([sys.executable, "-S", __file__, "--orders", str(folder)])

    def give(self, submission_id, order, text=""):
        (self.folder / f"{submission_id}.{order}").write_text(text)

    def lift(self, submission_id, order):
        (self.folder / f"{submission_id}.{order}").unlink()

    def starts(self, submission_id):
        return self._lines(f"{submission_id}.starts")

    def requests(self, submission_id):
        return self._lines(f"{submission_id}.requests")

    def chats_by_pid(self, submission_id):
        return Counter(self._lines(f"{submission_id}.chats"))

    def adapter_calls(self, engine_id):
        return self._lines(f"{engine_id}.adapters")

    def probes(self, submission_id):
        return len(self._lines(f"{submission_id}.probes"))

    def scrapes(self, submission_id):
        return len(self._lines(f"{submission_id}.scrapes"))

    def hangups(self, submission_id):
        return len(self._lines(f"{submission_id}.hangups"))

    def running(self, submission_id):
        from tests.support.processes import is_alive

        return [start["pid"] for start in self.starts(submission_id) if is_alive(start["pid"])]

    def _lines(self, name):
        file = self.folder / name
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def one_token(logprob):
    return {"token_logprobs": [logprob], "tokens": ["token_id:40"], "top_logprobs": [{"token_id:40": logprob}]}


def alternatives(count, tilt):
    """Tokens that no prompt has, which share nearly all the probability."""
    logits = [tilt * (rank % 2) - rank / 2 for rank in range(count)]
    total = math.fsum(map(math.exp, logits))
    return {10**6 + rank: {"logprob": logit - math.log(total)} for rank, logit in enumerate(logits)}


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--orders", "--served-model-name", "--host", "--port"):
        parser.add_argument(flag)
    given, _ = parser.parse_known_args()

    def order(name):
        return Path(given.orders, f"{given.served_model_name}.{name}")

    def note(name, value):
        with order(name).open("a") as file:
            file.write(json.dumps(value) + "\n")

    in_flight, unanswered, steps, adapters = [], set(), [0], {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/v1/models":
                if order("forget").exists():
                    adapters.clear()
                    order("forget").unlink()
                return self.answer(200, {"data": [{"id": name} for name in (given.served_model_name, *adapters)]})
            if self.path != "/metrics":
                return self.answer(200, {"version": "0.0"})
            if order("unmetered").exists():
                return self.answer(404, {})
            steps[0] += order("busy").exists() or order("working").exists()
            note("scrapes", {})
            self.send_response(200)
            self.end_headers()
            series = {"num_requests_running": len(unanswered), "generation_tokens_total": steps[0]}
            return self.wfile.write("".join(f'vllm:{key}{{engine="0"}} {n}\n' for key, n in series.items()).encode())

        def do_POST(self):
            unanswered.add(self)
            try:
                self.reply(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            finally:
                unanswered.remove(self)
                steps[0] += 1

        def change_adapters(self, request):
            note("adapters", [self.path.removeprefix("/v1/").partition("_")[0], request["lora_name"]])
            if "lora_path" not in request:
                return self.answer(200 if adapters.pop(request["lora_name"], None) else 404, {})
            file = Path(request["lora_path"], "adapter_config.json")
            behaviour = json.loads(file.read_text()).get("scripted", "works")
            if behaviour == "refused" or request["lora_name"] in adapters or "--enable-lora" not in sys.argv:
                return self.answer(400, {"error": {"message": "scripted refusal"}})
            adapters[request["lora_name"]] = behaviour
            return self.answer(200, {})

        def reply(self, request):
            if "lora_name" in request:
                return self.change_adapters(request)
            if request["model"] not in (given.served_model_name, *adapters):
                return self.answer(404, {"error": {"message": f"The model {request['model']} does not exist."}})
            adapter = adapters.get(request["model"])
            is_chat = len(request.get("prompt") or request["input"][0]) > 1
            # A scorer's first request comes from the startup check.
            is_probe = not is_chat and (request.get("max_tokens") == 1 or ("input" in request and steps[0] > 0))
            note("probes" if is_probe else "requests", request)
            if adapter == "crashes" or (is_chat and adapter == "crashes in chats"):
                print("RuntimeError: the adapter crashed the engine", flush=True)
                os._exit(1)
            if is_chat:
                note("chats", os.getpid())
            while order("busy").exists() or (
                order("stuck").exists() and order("stuck").read_text() == str(os.getpid())
            ):
                time.sleep(0.05)
            if is_chat and order("takes").exists():
                time.sleep(float(order("takes").read_text()))
            if is_chat and order("write").exists() and "prompt_logprobs" not in request:
                return self.write(request, json.loads(order("write").read_text()))
            if request.get("stream") and not order("broken").exists():
                return self.stream()
            if is_chat and not self.outlasts_hanging():
                return None
            if is_chat and order("crowded").exists():
                room, seconds = map(float, order("crowded").read_text().split())
                in_flight.append(self)
                time.sleep(seconds if len(in_flight) > room else 0.05)
                in_flight.remove(self)
            if "prompt_logprobs" in request:
                read = [
                    None,
                    *({token: {"logprob": -1.5 if adapter == "works" else -2}} for token in request["prompt"][1:]),
                ]
                tilt = float(order("tilt").read_text()) if order("tilt").exists() else 0
                for row in read[1:]:
                    if request["prompt_logprobs"] >= 20:
                        row.update({token: {"logprob": -30 - tilt} for token in row})
                        row.update(alternatives(request["prompt_logprobs"], tilt))
                return self.answer(400 if order("deaf").exists() else 200, {"choices": [{"prompt_logprobs": read}]})
            failures = int(order("fail").read_text()) if is_chat and order("fail").exists() else 0
            if failures:
                order("fail").write_text(str(failures - 1))
            if failures or order("broken").exists():
                return self.answer(500, {"error": {"message": "scripted failure"}})
            suffix = f" of {request['model']}" if adapter else ""
            choices = [
                {
                    "index": n,
                    "text": order("say").read_text() if order("say").exists() else f" reply {n}{suffix}",
                    "finish_reason": "stop",
                    "logprobs": one_token(-abs(n - 1)),
                }
                for n in range(request.get("n", 0))
            ]
            scores = json.loads(order("scores").read_text()) if order("scores").exists() else [0.5]
            data = [{"probs": [score + n for score in scores]} for n in range(len(request.get("input", [])))]
            return self.answer(200, {"choices": choices, "data": data})

        def write(self, request, script):
            tokens = script["grammar" if "structured_outputs" in request else "free"]
            reason = "length" if len(tokens) > request["max_tokens"] else "stop"
            tokens = tokens[: request["max_tokens"]]

            def choice(index, part, reason):
                names = [f"token_id:{token}" for token, _ in part]
                top = [{name: -1, f"token_id:{script.get('rival', 40)}": -0.5} for name in names]
                logprobs = {"token_logprobs": [-1] * len(part), "tokens": names, "top_logprobs": top}
                text = "".join(text for _, text in part)
                return {"index": index, "text": text, "finish_reason": reason, "logprobs": logprobs}

            if not request.get("stream"):
                return self.answer(200, {"choices": [choice(n, tokens, reason) for n in range(request["n"])]})
            self.send_response(200)
            self.end_headers()
            with suppress(ConnectionError):
                for number, token in enumerate(tokens, 1):
                    chunk = {"choices": [choice(0, [token], reason if number == len(tokens) else None)]}
                    self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            return None

        def stream(self):
            self.send_response(200)
            self.end_headers()
            for text, reason in ((" ", None), (" one ", None), ("two", None), (" \n", "stop")):
                if text == "two" and (not self.outlasts_hanging() or order("fail").exists()):
                    return
                choice = {"index": 0, "text": text, "finish_reason": reason, "logprobs": one_token(-1)}
                self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

        def outlasts_hanging(self):
            while order("hang").exists():
                if select.select([self.connection], [], [], 0.02)[0]:
                    note("hangups", {})
                    return False
            return True

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    seen = ("CUDA_", "MODELYARD_", "HF_TOKEN", "AWS_SECRET")
    environment = {name: value for name, value in os.environ.items() if name.startswith(seen)}
    note("starts", {"pid": os.getpid(), "arguments": sys.argv, "environment": environment})
    print("loading weights", flush=True)
    while order("slow").exists():
        time.sleep(0.02)
    if order("crash").exists():
        sys.exit(order("crash").read_text())
    if order("output").exists():
        print(order("output").read_text(), flush=True)
    ThreadingHTTPServer.request_queue_size = 256
    ThreadingHTTPServer((given.host, int(given.port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
