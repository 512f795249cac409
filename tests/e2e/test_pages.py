"""The web pages in Chromium, against a stack of real processes."""

import csv
import io
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, tab
from tests.support.models import tiny_reasoner
from tests.support.stack import Shell
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'></textarea><i id=leak>"
PAGES = ("/", "/ui/submit", "/ui/leaderboard", "/ui/arena", "/ui/cost", "/ui/system")
PAGES += ("/ui/evaluations", "/ui/evaluate", "/ui/datasets", "/ui/judges", "/ui/compare")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def stack(scripted, tmp_path_factory):
    measuring = {"MODELYARD_PROFILE_SECONDS": "1", "MODELYARD_SCORE_SECONDS": "1", "MODELYARD_RATING_INTERVAL": "0.2"}
    with Shell(tmp_path_factory.mktemp("home"), **scripted | measuring) as shell:
        output = shell.up().stdout
        shell.link = next(line for line in output if "Sign in" in line).split()[-1]
        yield shell


@pytest.fixture
def page(browser, stack):
    with tab(browser, stack.client.url) as page:
        page.goto(stack.client.sign_in_link())
        yield page
    for record in stack.client.records(status="deployed"):
        stack.client.teardown(record["submission_id"])


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()
    # A click returns when the next page starts to arrive, and `all` or `count` would then see only a part of it.
    page.wait_for_load_state()


def excuse(page, cause):
    """The page's own updates may have met the same fault, any number of times."""
    assert any(cause in line for line in page.complaints)
    page.complaints[:] = [line for line in page.complaints if cause not in line]


def serving(stack, **submission):
    name = stack.client.submit(submission)
    stack.until(name, stage="serving")
    return name


def test_the_link_that_up_prints_signs_in_once_to_pages_that_say_they_are_empty(browser, stack):
    with tab(browser, stack.client.url) as page, tab(browser, stack.client.url) as second:
        page.goto(stack.link)
        for path, words in (("/", "No submissions yet"), ("/ui/leaderboard", "No models"), ("/ui/arena", "two models")):
            page.goto(path)
            expect(page.locator(".empty:visible")).to_contain_text(words)
        assert page.evaluate("document.cookie") == ""

        second.goto(stack.link)
        expect(second.get_by_role("alert")).to_contain_text("has been used")
        second.goto("/ui/system")
        second.get_by_label("API key").fill(stack.files.admin_key())
        second.keyboard.press("Enter")
        expect(second.locator(".services .badge")).to_have_text(["1 of 1 ready"] * 7)
        press(second, "Sign out")
        second.goto("/")
        expect(second).to_have_url(re.compile("/ui/sign-in$"))


def test_submit_watch_chat_resubmit_and_tear_down(page, stack, hub, orders, new_repo):
    page.goto("/ui/submit")
    page.get_by_label("Repo", exact=True).fill(new_repo("test/paged"))
    page.get_by_label("Formatter", exact=True).select_option("chatml")
    expect(page.locator("#preview")).to_contain_text("<|im_start|>user\nIs it far?<|im_end|>")
    page.get_by_label("top_p").fill("7")
    page.get_by_label("best_of").fill("2")
    press(page, "Submit")
    expect(page.locator("#top_p-problem")).to_contain_text("the highest allowed is 1")
    expect(page.get_by_label("top_p")).to_be_focused()
    expect(page.get_by_label("best_of")).to_have_value("2")
    page.get_by_label("top_p").fill("0.9")
    press(page, "Inspect first")
    expect(page.locator("#outcome")).to_contain_text(re.compile("would be accepted.*LlamaForCausalLM", re.DOTALL))

    hub.hold_weights()
    press(page, "Submit")
    expect(page.locator(".now")).to_contain_text(re.compile("Inspecting|Uploading"))
    page.evaluate("window.loadedOnce = true")
    hub.release_weights()
    expect(page.locator(".timeline .done")).to_have_count(5)
    expect(page.locator(".chart")).to_have_count(3)
    expect(page.locator("text.mark", has_text="target 3.7 s")).to_be_visible()
    expect(page.locator("#log")).to_contain_text("Accepted LlamaForCausalLM")
    page.get_by_label("Level").select_option("error")
    expect(page.locator("#log li:visible")).to_have_count(0)
    assert page.evaluate("window.loadedOnce")
    assert stack.client.events("test-paged_v1")[0]["body"]["generation_params"]["top_p"] == 0.9

    message = page.get_by_label("Your message")
    for text in ("one", "two"):
        message.fill(text)
        message.press("Enter")
        expect(page.locator("#chat li").last).to_have_text("reply 1")
    orders.give("test-paged_v1", "fail", "1")
    message.fill("three")
    message.press("Enter")
    expect(page.locator("#chat .problem")).to_contain_text("scripted failure")
    expect(message).to_have_value("three")
    assert "502" in page.complaints.pop()

    page.reload()
    expect(page.locator("#chat li")).to_have_text(["one", "reply 1", "two", "reply 1"])
    expect(message).to_have_value("three")

    page.get_by_role("link", name="Resubmit").click()
    expect(page.get_by_label("top_p")).to_have_value("0.9")
    page.get_by_label("temperature").fill("0.5")
    press(page, "Resubmit")
    expect(page.locator("h1")).to_contain_text("test-paged_v2")
    expect(page.locator(".versions .change")).to_have_text(["temperature 1.0 → 0.5"])
    page.get_by_role("link", name="Deactivate").click()
    page.get_by_label("Reason").fill("It rambles.")
    assert stack.client.record("test-paged_v2")["status"] in ("pending", "deployed")
    press(page, "Deactivate")
    expect(page.locator("#deactivated")).to_contain_text(re.compile("Deactivated by admin.*It rambles", re.DOTALL))

    page.goto("/ui/models/test-paged_v1")
    page.get_by_role("link", name="Tear down").click()
    assert stack.client.record("test-paged_v1")["status"] == "deployed"
    press(page, "Tear down")
    expect(page.locator("h1 .badge")).to_have_text("torndown")
    expect(page.locator("#chat")).to_be_hidden()


def test_the_form_submits_what_it_shows_and_back_brings_it_back(page, stack, hub, tmp_path):
    hub.add("test/edited", tiny_reasoner(tmp_path, seed=11))
    first = stack.until(stack.client.submit({"model_repo": "test/edited", "tags": {"lr": "1"}}), status="deployed")
    page.goto(f"/ui/models/{first['submission_id']}/resubmit")
    page.get_by_text("Templates", exact=True).click()
    page.get_by_label("Response").fill("Sure:")
    expect(page.get_by_label("Formatter", exact=True)).to_have_value("custom")
    expect(page.get_by_label("max_output_tokens")).to_have_value(str(first["max_output_tokens"]))
    press(page, "Add a word")
    words = page.get_by_label("A word", exact=True)
    for word in ("[INST]", "dropped", '"\\n"', "{user_name}:"):
        page.keyboard.insert_text(word)
        page.keyboard.press("Enter")
    page.get_by_label("Remove this word").nth(1).click()
    page.get_by_label("The very commit").check()
    page.get_by_label("Revision", exact=True).fill("main")
    expect(page.get_by_label("The very commit")).not_to_be_checked()
    press(page, "Inspect first")
    expect(page.locator("#outcome")).to_contain_text("would be accepted")
    page.get_by_label("Repo", exact=True).fill("test/mistyped")
    expect(page.locator("#outcome")).to_have_text("The form has changed since it was inspected.")
    press(page, "Resubmit")
    expect(page.locator("#summary")).to_contain_text("repo_not_found")

    page.go_back()
    expect(page.get_by_label("Repo", exact=True)).to_have_value("test/mistyped")
    expect(words).to_have_count(3)
    page.get_by_label("Repo", exact=True).fill("test/edited")
    press(page, "Resubmit")
    expect(page.locator("h1")).to_contain_text("test-edited_v2")
    second = stack.until("test-edited_v2", status="deployed")
    assert (second["formatter"], second["tags"]) == (first["formatter"] | {"response_template": "Sure:"}, {"lr": "1"})
    stopping = {"stopping_words": ["[INST]", "\n", "{user_name}:"]}
    assert second["generation_params"] == first["generation_params"] | stopping

    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.locator("#prompt")).to_contain_text("Sure:")
    assert page.locator("#prompt dd").last.bounding_box()["width"] > 250


def test_a_model_that_reasons_from_the_form_to_the_chat_and_the_arena(page, stack, hub, orders, tmp_path):
    hub.add("test/thinker", tiny_reasoner(tmp_path, seed=7))
    name = "test-thinker_v1"
    orders.give(name, "say", f"<think>\n{MARKUP}\n</think>\n\nthe answer")
    page.goto("/ui/submit")
    page.get_by_label("Repo", exact=True).fill("test/thinker")
    page.get_by_label("Preset").select_option("api")
    expect(page.get_by_label("best_of")).to_have_attribute("placeholder", "1")
    page.get_by_label("max_input_tokens").fill("20")
    press(page, "Inspect first")
    # The sample chat is too long for it, which is no reason to refuse the model.
    expect(page.locator("#outcome")).to_contain_text(re.compile("accepted.*own chat template.*It reasons", re.DOTALL))
    page.get_by_label("max_input_tokens").fill("200")
    page.get_by_label("overflow").select_option("truncate")
    page.get_by_label("Variables for its own template").fill("{enable_thinking: false}")
    press(page, "Inspect first")
    expect(page.locator("#preview")).to_contain_text(re.compile("Is it far.*</think>.*The exact prompt", re.DOTALL))
    page.get_by_label("Variables for its own template").fill("{enable_thinking: true}")
    expect(page.locator("#preview")).not_to_contain_text("The exact prompt")
    press(page, "Submit")
    expect(page.locator(".timeline .done")).to_have_count(5)
    expect(page.locator("#prompt")).to_contain_text(re.compile("chat_template.*true.*reasoning", re.DOTALL))
    assert stack.client.record(name)["best_of"] == 1

    page.get_by_label("Your message").fill("long " * 300)
    press(page, "Send")
    expect(page.locator("#chat li.bot")).to_have_text("the answer")
    expect(page.locator("#chat li.reasoning")).to_have_text(f"Reasoning{MARKUP}")
    expect(page.locator("#chat li.aside")).to_contain_text("did not fit")

    stack.until(stack.client.resubmit(name), stage="serving")
    page.goto("/ui/arena")
    page.get_by_label("Your message").fill("hi")
    with page.expect_response("**/ui/arena/chat") as battle:
        press(page, "Send")
    expect(page.locator("div.duel p")).to_have_text(["the answer"] * 2)
    assert "onerror" not in battle.value.text()


def test_a_failure_shows_in_the_list_as_it_happens_and_leads_with_its_cause(page, stack):
    page.get_by_label("Search").fill("MISSING")
    expect(page.locator(".empty")).to_contain_text("Nothing matches")
    name = stack.client.submit({"model_repo": "test/missing"})
    expect(page.locator("tbody tr")).to_contain_text([re.compile("failed.*repo_not_found", re.DOTALL)])
    page.get_by_role("link", name=name).click()
    first = page.locator("#summary > :nth-child(2)")
    expect(first).to_contain_text(re.compile("does not exist or is private.*What to do: Check the name", re.DOTALL))
    expect(page.locator(".timeline .failed")).to_contain_text("Prepare")


def test_nothing_typed_is_lost_when_the_gateway_cannot_be_reached(page):
    page.goto("/ui/submit")
    page.get_by_text("Paste a record instead").click()
    page.locator("#pasted").fill(
        "a title\n\nmodel_repo: test/pasted\nstatus: torndown\ngeneration_params: {'top_k': 80}"
    )
    page.context.set_offline(True)
    press(page, "Fill in the form")
    expect(page.locator("#form-problem")).to_have_text("The gateway does not answer.")
    page.context.set_offline(False)
    press(page, "Fill in the form")
    expect(page.get_by_label("top_k")).to_have_value("80")
    excuse(page, "DISCONNECTED")
    expect(page.get_by_label("Repo", exact=True)).to_have_value("test/pasted")


def test_votes_by_keyboard_reach_the_leaderboard_and_its_export(page, stack, orders, new_repo):
    names = {"good": "test-liked_v1", "bad": "test-disliked_v1"}
    for text, name in names.items():
        orders.give(name, "say", text)
        serving(stack, model_repo=new_repo(f"test/{name[5:-3]}"), model_name="=1+1")
    page.goto("/ui/arena")
    for turn in range(12):
        expect(page.get_by_label("Your message")).to_be_focused()
        page.keyboard.type("hi")
        page.keyboard.press("Enter")
        duel = page.get_by_role("group", name="The two replies")
        expect(duel).to_be_focused()
        assert "liked" not in duel.inner_html()
        is_left = duel.locator("[data-side=left] p").inner_text() == "good"
        page.keyboard.press("0" if turn == 0 else "1" if is_left else "ArrowRight")
        expect(page.locator("li.duel")).to_have_count(turn + 1)
    expect(page.locator(".chosen .id")).to_have_text([names["good"]] * 11)

    page.goto("/ui/leaderboard?live=true")
    expect(page.locator("tbody .id")).to_have_text(list(names.values()))
    expect(page.locator("tbody tr").first).to_contain_text("95.8%")
    expect(page.locator("tbody .interval")).to_have_count(2)
    page.get_by_role("link", name="Rating").click()
    expect(page.locator("tbody .id")).to_have_text(list(names.values())[::-1])
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    rows = list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    assert [(row["num_wins"], row["model_name"]) for row in rows] == [("0", "'=1+1"), ("11", "'=1+1")]


def test_the_arena_casts_no_vote_and_loses_no_text_by_accident(page, stack, orders, new_repo):
    names = [serving(stack, model_repo=new_repo(f"test/careful-{letter}")) for letter in "ab"]
    votes = []
    page.on("request", lambda request: request.url.endswith("/vote") and votes.append(request.post_data_json))
    page.clock.install()
    page.goto("/ui/arena")
    message, duel = page.get_by_label("Your message"), page.locator("div.duel")

    def send(text):
        message.fill(text)
        press(page, "Send")

    orders.give(names[0], "hang")
    asked = len(orders.requests(names[0]))
    send("never answered")
    wait_for(lambda: len(orders.requests(names[0])) > asked)
    press(page, "Start over")
    expect(page.locator(".talk li")).to_have_count(0)
    wait_for(lambda: orders.hangups(names[0]))

    send("hi")
    page.keyboard.type("top ")
    orders.lift(names[0], "hang")
    expect(duel).to_be_visible()
    page.clock.run_for(1000)
    page.keyboard.type("10")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    expect(page.locator("#arena .problem")).to_contain_text("Choose a reply first")

    page.get_by_role("link", name="Leaderboard").click()
    page.go_back()
    expect(duel).to_be_visible()
    expect(message).to_have_value("top 10")
    assert votes == []
    message.press("Escape")
    page.keyboard.press("2")
    expect(page.locator("li.duel .chosen")).to_have_count(1)
    with page.expect_request("**/ui/arena/chat") as chat:
        message.press("Enter")
    assert [one["message"] for one in chat.value.post_data_json["chat_history"]] == ["hi", "reply 1", "top 10"]

    expect(duel).to_be_focused()
    page.keyboard.type("and 2")
    expect(message).to_have_value("and 2")
    message.press("Escape")
    stack.client.teardown(names[0])
    expect(page.locator("#arena")).to_be_hidden()
    page.keyboard.press("ArrowRight")
    page.get_by_role("link", name="Leaderboard").click()
    assert votes == [{"winner": "right"}]


def test_a_page_says_that_its_key_is_revoked_and_goes_on_after_a_sign_in_in_another_tab(browser, stack):
    first, second, third = (stack.client.create_key(name) for name in ("kim", "kim", "lee"))
    with tab(browser, stack.client.url) as page:
        other = page.context.new_page()

        def sign_in(tab, key):
            tab.goto("/ui/sign-in?next=/ui/evaluate")
            tab.get_by_label("API key").fill(key["key"])
            press(tab, "Sign in")
            tab.wait_for_url("**/ui/evaluate")

        page.clock.install()
        sign_in(page, first)
        page.goto("/ui/submit")
        page.get_by_label("Repo", exact=True).fill("test/absent")
        stack.client.revoke_key(first["key_id"])
        page.clock.run_for(5000)
        expect(page.locator("#signed-out")).to_be_visible()
        expect(page.locator(".who")).to_be_hidden()

        sign_in(other, second)
        expect(page.locator("#signed-out")).to_be_hidden()
        # As if the news from the other tab had not arrived.
        page.locator("meta[name=csrf]").evaluate("meta => meta.content = 'earlier'")
        press(page, "Submit")
        expect(page.locator("h1")).to_contain_text("test-absent_v1")

        page.get_by_role("link", name="Tear down").click()
        page.get_by_label("Reason").fill("A typo.")
        press(other, "Sign out")
        expect(page.locator("#signed-out")).to_be_visible()
        press(page, "Tear down")
        sign_in(other, third)
        expect(page.locator("#someone-else")).to_contain_text("signed in as lee")
        sign_in(other, second)
        expect(page.locator("#someone-else")).to_be_hidden()
        press(page, "Tear down")
        expect(page.locator("#teardown_requested")).to_contain_text(re.compile("by kim.*A typo", re.DOTALL))
        page.complaints[:] = [line for line in page.complaints if not re.search("status of 40[13]", line)]


def test_a_page_says_when_the_gateway_hangs_and_asks_no_sooner_than_it_is_told(page):
    page.clock.install()
    page.goto("/ui/system")
    held = []
    page.route("**/ui/system", lambda route: held.append(route))
    wait_for(lambda: page.clock.run_for(500) or held)
    page.clock.run_for(5000)
    expect(page.locator("#stale")).to_contain_text(re.compile("not been updated since .* does not answer"))
    expect(page.locator("#system")).to_have_css("filter", "grayscale(1)")

    refusal = {"error": {"message": "Too many.", "hint": ""}}
    held.pop().fulfill(status=429, headers={"Retry-After": "600"}, json=refusal)
    expect(page.locator("#stale")).to_contain_text("Too many.")
    page.clock.run_for(30_000)
    assert held == []
    page.unroute("**/ui/system")
    page.clock.fast_forward(600_000)
    expect(page.locator("#stale")).to_be_hidden()
    excuse(page, "429")


def test_markup_stays_text_everywhere_and_no_page_is_wider_than_a_phone(browser, stack, orders, new_repo):
    key = stack.client.create_key(MARKUP)["key"]
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    with tab(browser, stack.client.url, **phone) as page, tab(browser, stack.client.url, **phone) as admin:

        def is_sound(tab):
            assert tab.locator("#leak, main img, main script").count() == 0
            assert tab.evaluate("document.documentElement.scrollWidth") <= 360, tab.url

        page.goto("/ui/submit")
        page.get_by_label("API key").fill(key)
        press(page, "Sign in")
        page.wait_for_url("**/ui/submit")
        page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
        inputs = page.locator("#submission :is([type=text], [type=password])").all()
        for field in inputs:
            field.fill(MARKUP)
        press(page, "Submit")
        expect(page.locator("#model_repo-problem")).to_be_visible()
        assert {field.input_value() for field in inputs} == {MARKUP}
        expect(page.locator("#preview")).to_contain_text(MARKUP)
        is_sound(page)

        page.goto("/ui/submit")
        names = [f"test-marked_v{number}" for number in (1, 2)]
        for name in names:
            orders.give(name, "say", MARKUP)
        page.get_by_label("Repo", exact=True).fill(new_repo("test/marked"))
        page.get_by_label("Name").fill(MARKUP)
        press(page, "Add a word")
        page.keyboard.insert_text(f"{MARKUP}!")
        page.get_by_label("Formatter", exact=True).select_option("custom")
        page.get_by_label("User", exact=True).fill(MARKUP + "{message}\\n")
        press(page, "Submit")
        expect(page.locator(".timeline .done")).to_have_count(5)
        stack.client.resubmit(names[0], {"model_name": f"{MARKUP}2", "tags": {"note": MARKUP}})
        stack.until(names[1], stage="serving")
        for path, replies in ((page.url, "#chat li"), ("/ui/arena", "li.user, div.duel p")):
            page.goto(path)
            page.get_by_label("Your message").fill(MARKUP)
            press(page, "Send")
            expect(page.locator(replies).last).to_have_text(MARKUP)
            is_sound(page)

        orders.give("test-marked_v3", "crash", MARKUP)
        failed = stack.until(stack.client.resubmit(names[0], {"dedicated": True}), status="failed")["submission_id"]
        stack.client.deactivate(names[1], MARKUP)
        admin.goto(stack.client.sign_in_link())
        own_pages = [f"/ui/models/{name}" for name in (*names, failed, f"{failed}/log", f"{names[0]}/resubmit")]
        for path in (*PAGES, *own_pages, f"{own_pages[0]}/teardown", f"/?search={MARKUP}&owner={MARKUP}"):
            admin.goto(path)
            is_sound(admin)
        admin.goto("/ui/leaderboard")
        admin.locator("a.tag", has_text="note=").click()
        expect(admin.locator("tbody .id")).to_have_text([names[1]])
        is_sound(admin)
        admin.goto(own_pages[0])
        admin.get_by_role("link", name=f"Compare with {names[1]}").click()
        admin.wait_for_url("**/ui/compare?*")
        admin.get_by_label("Your message").fill(MARKUP)
        admin.keyboard.press("Enter")
        expect(admin.locator("#answers article > p")).to_contain_text(["so it takes no chats", MARKUP])
        is_sound(admin)
        admin.goto(own_pages[2])
        for part in (".cause", "#log", ".byline", ".record", ".versions"):
            expect(admin.locator(part)).to_contain_text(MARKUP.split('"')[0])
        is_sound(admin)
    stack.client.teardown(names[0])
