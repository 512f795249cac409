"""The pages of evaluations, datasets and judges, without a browser."""

import re

import pytest

from modelyard.domain.evaluations.records import StoredReply
from modelyard.domain.submissions.submission import GenerationParams
from tests.gateway.test_pages import new_key, signed_in
from tests.support import samples
from tests.support.evaluations import Evaluating
from tests.support.judged import BASELINE, judged

MARKUP = "<i id=leak>"
ESCAPED = "&lt;i id=leak&gt;"


@pytest.fixture
def evaluating(broker, store):
    return Evaluating(broker, store)


async def deploy(installation, name, temperature=1.0):
    uploaded = samples.uploaded(generation_params=GenerationParams(temperature=temperature))
    for event in (samples.submitted(), uploaded, samples.deployed(), samples.checked()):
        await installation.broker.events.append(name, event)


async def test_a_result_is_shown_with_its_replies_is_voted_on_and_outlasts_its_dataset(api, installation, evaluating):
    def reply(model, row):
        return StoredReply(text=f"{MARKUP} {len(model)} {row}")

    await deploy(installation, BASELINE)
    await deploy(installation, "new-one", temperature=0.25)
    leads = {"new-one": [0.25] * 10 + [None, -0.25]}
    await judged(evaluating, await evaluating.dataset(12), leads, reply=reply, criteria=MARKUP)
    await installation.override("new-one", evaluation_id="done")
    page = "/ui/evaluations/done"
    async with signed_in(api) as browser, signed_in(api, (await new_key(api, "dev"))["key"]) as stranger:
        for path in ("/ui/evaluations", "/ui/models/new-one"):
            assert (await browser.call("GET", path), f'href="{page}"' in browser.text) == (200, True)
            assert (await stranger.call("GET", path), page in stranger.text) == (200, False)
        for path in (page, f"{page}/vote", f"{page}/export"):
            assert await stranger.call("GET", path) == 404
        assert await browser.call("GET", page) == 200
        for words in ("It is clear.", "70.5%", "60% to 80%", "<strong>75%</strong>", f"{ESCAPED} 7 12", "offset=10"):
            assert words in browser.text
        assert (MARKUP in browser.text, "data-live" in browser.text) == (False, False)
        assert re.findall(r"Row (\d+)", browser.text)[:2] == ["12", "1"]
        assert re.search("<tr><th>Model</th><th>temperature</th></tr>", browser.text)
        await browser.call("GET", f"{page}?offset=10")
        assert "unreadable when shown first" in browser.text
        await browser.call("GET", f"{page}?offset=1000")
        assert "past the end" in browser.text
        assert (await browser.call("GET", f"{page}/export"), browser.text.count("\n")) == (200, 12)

        await browser.call("GET", f"{page}/vote")
        assert [word for word in (BASELINE, "new-one", "aseline", "andidate", MARKUP) if word in browser.text] == []
        ballot = re.search('name="ballot_id" value="(.+?)"', browser.text)[1]
        assert await browser.post(f"{page}/vote", ballot_id=ballot, winner="left") == 200
        assert all(words in browser.text for words in (BASELINE, "new-one", "You chose A.", "Votes: 1."))

        assert await stranger.post("/ui/datasets/remove?name=chats&owner=admin") == 403
        assert await browser.post("/ui/datasets/remove?name=chats&owner=admin") == 303
        assert await browser.call("GET", page) == 200
        assert all(words in browser.text for words in ("70.5%", "The dataset chats was removed"))
        assert (await browser.call("GET", f"{page}/vote"), "was removed" in browser.text) == (409, True)


async def test_the_forms_add_a_dataset_and_a_judge_and_start_and_cancel_an_evaluation(api, installation):
    for name in ("a", "b"):
        await deploy(installation, name)
    async with signed_in(api) as browser, signed_in(api, (await new_key(api, "dev"))["key"]) as developer:
        upload = "/ui/datasets?name=mine&filename=prompts.txt"
        assert await browser.call("POST", upload, data=b"Hello\nGoodbye\n") == 403
        assert (
            await browser.call("POST", upload, data=b"Hello\nGoodbye\n", headers={"X-CSRF-Token": browser.csrf}) == 200
        )
        assert (await browser.call("GET", "/ui/datasets"), 'data-own="mine"' in browser.text) == (200, True)
        assert (await developer.call("GET", "/ui/datasets"), "mine" in developer.text) == (200, False)

        judge = {"name": "outside", "url": f"http://127.0.0.1:{api.settings.port}/v1", "model": MARKUP, "key": "sk-1"}
        assert (await developer.call("GET", "/ui/judges"), await developer.post("/ui/judges", **judge)) == (403, 403)
        await browser.post("/ui/judges", **judge, concurrency="65")
        assert ("the highest allowed is 64" in browser.text, "sk-1" in browser.text) == (True, False)
        assert await browser.post("/ui/judges", **judge, max_calls="7") == 303
        assert (await browser.post("/ui/judges", **judge), "already a judge" in browser.text) == (200, True)
        assert await browser.post("/ui/judges", **judge, max_calls="7", replace="on") == 303
        await browser.call("GET", "/ui/judges")
        assert [words in browser.text for words in ("0 of 7", ESCAPED, MARKUP, "sk-1")] == [True, True, False, False]

        asked = {"model:b": "on", "model:a": "on", "dataset": "mine", "baseline": "", "judge": ""}
        await browser.post("/ui/evaluate", **asked)
        assert all(words in browser.text for words in ("no_references", 'name="model:a" checked', "selected>mine"))
        assert await browser.post("/ui/evaluate", **asked | {"judge": "outside"}) == 303
        page, [started] = browser.headers["Location"], await api.ok("GET", "/evaluations")
        assert (started["models"], started["judge"]["kind"], started["all"]) == (["b", "a"], "external", False)
        await browser.call("GET", page)
        assert all(words in browser.text for words in ("data-live", "No evaluator is running"))
        assert f'href="{page}/cancel"' in browser.text
        assert (await browser.call("GET", f"{page}/cancel"), "cannot be resumed" in browser.text) == (200, True)
        assert await browser.call("GET", f"{page}/vote") == 409
        assert (await developer.post(f"{page}/cancel"), await browser.post(f"{page}/cancel")) == (404, 303)
        await browser.call("GET", page)
        assert "cancelled before it had compared" in browser.text
        assert (await browser.post("/ui/judges/remove?name=outside"), await api.ok("GET", "/judges")) == (303, [])
