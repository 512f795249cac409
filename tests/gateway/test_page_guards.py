"""What keeps the pages from misleading a person, or from doing what the person did not mean."""

import html
import re

from modelyard.domain.submissions import events as ev
from tests.gateway.test_pages import new_key, signed_in
from tests.support import samples


def words_on(browser):
    return " ".join(html.unescape(re.sub("<.*?>", " ", browser.text)).split())


async def test_ending_a_model_asks_first_and_its_record_and_page_say_who_and_why(api, installation):
    for event in (samples.submitted(developer_uid="owner"), *samples.serving()[1:]):
        await installation.broker.events.append("a", event)
    await api.ok("PUT", "/aliases/prod", {"submission_id": "a"})
    async with signed_in(api, (await new_key(api, "owner"))["key"]) as browser:
        await browser.call("GET", "/ui/models/a")
        assert re.findall('method="post" action="(.*?)"', browser.text) == ["/ui/sign-out", "/ui/models/a/fidelity"]
        await browser.call("GET", "/ui/models/prod/deactivate")
        assert 'action="/ui/models/a/deactivate"' in browser.text
        assert "the alias prod will get errors" in browser.text
        assert (await api.ok("GET", "/models/a"))["status"] == "deployed"

        await browser.post("/ui/models/a/deactivate", reason="It <b>rambles</b>.")
        await api.ok("POST", "/models/a/teardown?reason=We need the GPU.")
        record = await api.ok("GET", "/models/a")
        assert (record["deactivated_by"], record["deactivation_reason"]) == ("owner", "It <b>rambles</b>.")
        assert (record["torn_down_by"], record["teardown_reason"]) == ("admin", "We need the GPU.")
        await installation.broker.events.append("a", ev.TornDown())
        await browser.call("GET", "/ui/models/a")
        told = r"Deactivated by owner .*? It <b>rambles</b>\. Torn down by admin .*? We need the GPU\."
        assert re.search(told, words_on(browser))
