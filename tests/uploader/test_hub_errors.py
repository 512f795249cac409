"""Whose fault each of the Hub's refusals is."""

import httpx2
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import hf_raise_for_status

from modelyard.broker.buckets.rows import Credential
from modelyard.errors import ModelyardError, OutageError, SubmissionError
from modelyard_uploader.sources.hub import HubRepo
from modelyard_uploader.sources.hub_errors import Token
from tests.support.buckets import Buckets
from tests.support.waiting import eventually

SECRET = "hf_ThisIsTheSecret"
EGRESS = (402, "EgressLimitReached", "You've downloaded 11 TB over the last 30 days.")
DISABLED = (403, None, "Access to this resource is disabled.")
FORBIDDEN = (403, None, "Please enable access to public gated repositories in your fine-grained token settings.")
INVALID = (401, None, "Invalid credentials in Authorization header")
GATED = (403, "GatedRepo", "Your request to access the model is awaiting a review.")


def headers_of(code, reason):
    return {name: value for name, value in (("X-Error-Code", code), ("X-Error-Message", reason)) if value}


def refusal(hub, kind, status, code, reason):
    hub.fail("/api/", status, headers=headers_of(code, reason))
    with pytest.raises(ModelyardError) as raised:
        HubRepo.open("owner/model", "main", kind and Token(SECRET, "a token", kind))
    return raised.value


def outcome_of(error):
    return "fails" if isinstance(error, SubmissionError) else "waits" if isinstance(error, OutageError) else "retries"


def test_each_refusal_has_its_own_code_and_culprit_and_quotes_the_hub(hub):
    for answer, code, outcomes in [
        (EGRESS, "hub_limit_reached", {"submitted": "fails", "stored": "waits", "login": "waits", None: "waits"}),
        (FORBIDDEN, "repo_forbidden", {"submitted": "fails", "stored": "waits", "login": "fails", None: "fails"}),
        (INVALID, "token_refused", {"submitted": "fails", "stored": "waits", "login": "fails"}),
        ((401, None, 'User Access Token "ci" is expired'), "token_refused", {"submitted": "fails"}),
        (DISABLED, "repo_disabled", {"stored": "fails", None: "fails"}),
        ((451, None, "Not available in your region."), "repo_disabled", {None: "fails"}),
        (GATED, "repo_gated", {"stored": "fails"}),
        ((404, "RepoNotFound", "Repository not found"), "repo_not_found", {"stored": "fails"}),
        ((403, None, ""), "repo_not_found", {"stored": "fails", None: "fails"}),
        ((400, None, "Invalid repo name"), "hub_refused", {None: "fails"}),
        ((409, None, "Another operation is in progress."), "hub_refused", {None: "retries"}),
        ((407, None, ""), "hub_unreachable", {None: "retries"}),
        ((429, None, "We had to rate limit you."), "hub_busy", {None: "retries"}),
    ]:
        for kind, outcome in outcomes.items():
            error = refusal(hub, kind, *answer)
            assert (error.code, outcome_of(error), answer[2] in error.message) == (code, outcome, True), (answer, kind)


@pytest.mark.parametrize(
    ("answer", "known_as"),
    [(EGRESS, errors.EgressLimitError), (DISABLED, errors.DisabledRepoError), (GATED, errors.GatedRepoError)],
)
def test_those_answers_are_the_ones_that_the_hubs_own_library_knows(answer, known_as):
    request = httpx2.Request("GET", "http://127.0.0.1/api/models/owner/model")
    with pytest.raises(known_as):
        hf_raise_for_status(httpx2.Response(answer[0], headers=headers_of(*answer[1:]), request=request))


def test_the_hubs_reason_is_cut_to_one_line_without_the_token(hub):
    message = refusal(hub, "submitted", 403, None, f"{SECRET} is\x1b[2J\tbad " + "x" * 5000).message
    assert ("(the token) is [2J bad x" in message, len(message) < 600) == (True, True)


async def test_a_submission_waits_for_the_operators_allowance_while_others_go_on(driver, llama):
    credential = Credential(token=SECRET, organizations=["acme"], developers=["admin"])
    await Buckets(driver.broker).credentials.put("ours", credential)
    driver.hub.fail("/acme/model/resolve/", EGRESS[0], times=10_000, headers=headers_of(*EGRESS[1:]))
    async with driver.running(max_attempts=1):
        waiting = await driver.submit(driver.publish(llama, "acme/model", token=SECRET))

        async def says_why():
            return EGRESS[2] in await driver.log(waiting)

        await eventually(says_why)
        assert (await driver.refusal("acme/model", token=SECRET)).code == "hub_limit_reached"
        driver.hub.recover()
        assert (await driver.outcome(waiting)).artifact
