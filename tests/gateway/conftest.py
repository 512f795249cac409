import aiohttp
import pytest

from tests.support.installation import KEY


class Api:
    def __init__(self, session, settings):
        self.session, self.settings = session, settings

    async def call(self, method, path, body=None, **options):
        async with self.session.request(
            method, path, **options, **({"json": body} if body is not None else {})
        ) as answer:
            self.headers = answer.headers
            return answer.status, await answer.json()

    async def ok(self, method, path, body=None, **options):
        status, answer = await self.call(method, path, body, **options)
        assert status == 200, answer
        return answer

    async def refused(self, method, path, body=None, **options):
        status, answer = await self.call(method, path, body, **options)
        assert set(answer["error"]) == {"code", "message", "hint", *(("type", "param") if "/v1/" in path else ())}
        return status, answer["error"]["code"]

    async def submit(self, **fields):
        return (await self.ok("POST", "/models/submit", {"model_repo": "owner/model"} | fields))["submission_id"]


@pytest.fixture
def gateway_settings():
    return {"max_chats": 1}


@pytest.fixture
async def api(installation, gateway_settings):
    url, headers = f"http://127.0.0.1:{installation.settings.port}", {"Authorization": f"Bearer {KEY}"}
    async with (
        installation.services("gateway", **gateway_settings) as [gateway],
        aiohttp.ClientSession(url, headers=headers) as session,
    ):
        yield Api(session, gateway.settings)


@pytest.fixture
def key_for(api):
    """Makes a key, and gives the options by which a call uses it."""

    async def make(name, role="developer", **quota):
        created = await api.ok("POST", "/keys", {"name": name, "role": role, "quota": quota})
        return {"headers": {"Authorization": f"Bearer {created['key']}"}}

    return make
