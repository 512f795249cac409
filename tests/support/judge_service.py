"""An OpenAI-compatible service on loopback, which answers as each test says."""

import inspect
import math
import re
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.ports import held_port


def replies_in(request):
    """Reply A and reply B, as a judge that goes by the headings' code sees them."""
    text = request["messages"][-1]["content"]
    code = re.search(r"the code (\w+)", text)[1]
    return re.search(rf"\[{code} reply A\]\n(.*)\n\n\[{code} reply B\]\n(.*)\n\n\[{code} end\]", text, re.S).groups()


def completion(text, probabilities=None, **fields):
    top = [{"token": token, "logprob": math.log(share)} for token, share in (probabilities or {}).items()]
    logprobs = {"content": [{"token": text, "logprob": -0.1, "top_logprobs": top}]} if top else None
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop", "logprobs": logprobs}
    return web.json_response({"choices": [choice]} | fields)


def failure(status, message="", **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def prefers_good(request):
    return completion("A" if "good" in replies_in(request)[0] else "B")


class JudgeService:
    def __init__(self):
        self.port = held_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.answer = prefers_good
        self.requests, self.keys, self.paths = [], [], []

    async def handle(self, request):
        self.paths.append(request.path)
        self.keys.append(request.headers.get("Authorization"))
        self.requests.append(body := await request.json())
        answer = self.answer(body)
        return await answer if inspect.iscoroutine(answer) else answer


@asynccontextmanager
async def judge_service():
    service, app = JudgeService(), web.Application()
    app.router.add_route("*", "/{path:.*}", service.handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", service.port).start()
    try:
        yield service
    finally:
        await runner.cleanup()
