"""The page at `/`, in headless Chromium."""

import os
import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.checkpoints import END, write_scripted
from tests.support.server import Server, wait_for

KEY = "key-of-the-page"
MARKUP = "<img src=x>"  # no character comes twice, so a scripted model can write it
ALPHABET = "BCDEFGHIJKLMNOPQRSTUVWXYZ"  # what follows "A"
ENDLESS = "0"
NOTHING = "\N{EN DASH}"
PHONE = {"width": 375, "height": 667}
TIMINGS = {"queue_ms": 20, "prefill_ms": 70, "transfer_ms": 30, "ttft_ms": 100, "migrations": 0}

expect.set_options(timeout=20_000)


# Of this module only: while Playwright runs, its event loop keeps `asyncio.run` from starting.
@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "the page's tests need chromium on PATH"
    with sync_playwright() as playwright:
        # Chromium cannot start its sandbox as root.
        yield playwright.chromium.launch(
            executable_path=program, chromium_sandbox=os.geteuid() != 0, args=["--disable-gpu"]
        )


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """It has a key and no chat template. Its name is markup, and so is what it writes after "?"."""
    folder = write_scripted(tmp_path_factory.mktemp("markup"), [[*f"?{MARKUP}".encode(), END]])
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    options = "--prefill", 0, "--api-key", KEY, "--served-model-name", MARKUP
    with Server(folder, *options, key=KEY) as server:
        yield server


class Tab:
    """A visitor's tab, which keeps its requests and all that the browser complains of."""

    def __init__(self, page):
        self.page, self.find = page, page.locator
        self.requests, self.complaints = [], []
        self.url = self.allowed_complaint = None
        self.message = page.get_by_role("textbox", name="Message")
        self.turn = page.locator(".turn").last
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("console", lambda message: self.complaints.append(message.text))

    def open(self, server, path="/"):
        self.url = server.url + path
        return self.page.goto(self.url)

    def open_with_key(self, server):
        self.allowed_complaint = "status of 401"
        self.open(server)
        self.give_key(KEY)

    def open_with_status(self, server, **changes):
        """Gives the status that the page will be told from now on, which may be edited."""
        status = server.json("/status") | changes
        self.page.route("**/status", lambda route: route.fulfill(json=status))
        self.open(server)
        return status

    def give_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        turns = self.find(".turn").count()
        self.send(text)
        expect(self.find(".turn").nth(turns).locator(".timeline")).to_be_visible()
        expect(self.button("Send")).to_be_visible()

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def last_body(self):
        return [each for each in self.requests if each.method == "POST"][-1].post_data_json

    def scrolls_sideways(self):
        overflows = "all => all.some(each => each.scrollWidth > each.clientWidth)"
        return self.find("html, #scroller, #cluster, .workers, .question").evaluate_all(overflows)


@pytest.fixture
def tab(browser):
    """Each test also shows that no request leaves the page's URL, and that the console is clean."""
    with browser.new_context() as context:
        yield (tab := Tab(context.new_page()))
    assert tab.requests and all(each.url.startswith(tab.url) for each in tab.requests)
    allowed = tab.allowed_complaint
    assert [each for each in tab.complaints if not (allowed and re.search(allowed, each))] == []


def test_an_answer_has_the_timeline_that_the_gateway_logged(tab, scripted):
    tab.open(scripted)
    tab.ask("a prompt that is long enough to fill some pages " * 3 + "A")
    expect(tab.turn.locator(".answer")).to_have_text(ALPHABET)
    tab.ask("W")
    request = tab.turn.locator(".origin").inner_text().split()[-1]
    (logged,) = scripted.logged(event="answered", request=request)
    assert logged["cached_tokens"] > 0
    summary = tab.turn.locator(".timeline summary")
    expect(summary).to_contain_text(f"{logged['cached_tokens']} of {logged['prompt_tokens']} tok")
    expect(summary).to_contain_text(f"{logged['completion_tokens']} tokens written")
    for stage, fact in {"prefill": "prefill_worker", "transfer": "transport"}.items():
        expect(tab.turn.locator(f".{stage} .where")).to_contain_text(logged[fact])
    expect(tab.turn.locator(".decode .where")).to_contain_text(logged["decode_worker"])
    for stage in ("queue", "prefill", "transfer"):
        value, unit = (
            tab.turn.locator(f".{stage} .time").inner_text().replace(NOTHING, "0 s").split()
        )
        shown_ms = float(value) * {"ms": 1, "s": 1000}[unit]
        assert shown_ms == pytest.approx(logged[f"{stage}_ms"], rel=0.06, abs=0.06)
    expect(tab.find("#first-token .p99")).to_have_text(re.compile(r"[\d.]+ m?s"))
    expect(tab.find(".worker .id")).to_have_count(2)


@pytest.mark.parametrize(("elapsed_ms", "shortened"), [(150, False), (5000, True)])
def test_the_timeline_is_to_scale_and_transfer_overlaps(tab, scripted, elapsed_ms, shortened):
    tab.open(scripted)
    expect(tab.message).to_be_visible()
    route = {"prefill_worker": "p", "decode_worker": "d", "transport": "shm", "migrations": 2}
    usage = {"prompt_tokens": 64, "completion_tokens": 11}
    usage["prompt_tokens_details"] = {"cached_tokens": 48}
    draw = """async (given) => {
        const { drawTimeline } = await import("./page/timeline.js");
        document.getElementById("turns").append(drawTimeline(...given));
    }"""
    tab.page.evaluate(draw, [TIMINGS | route, usage, elapsed_ms])
    bars = [bar.bounding_box() for bar in tab.find(".bar").all()]
    px_a_ms = bars[2]["width"] / TIMINGS["prefill_ms"]
    starts = [(bar["x"] - bars[0]["x"]) / px_a_ms for bar in bars]
    *lengths, decode = [bar["width"] / px_a_ms for bar in bars]
    assert starts == pytest.approx([0, 10, 30, 85, 100], abs=0.5)
    assert lengths == pytest.approx([10, 20, 70, 30], abs=0.5)
    assert (decode != pytest.approx(elapsed_ms - 100, abs=0.5)) == shortened
    assert ("shortened" in tab.find(".caveat").inner_text()) == shortened
    expect(tab.find(".timeline summary")).to_contain_text(re.compile("75% cache hit.*2 migrations"))


def test_a_chat_remembers_its_turns_until_a_new_one(tab, scripted):
    tab.open(scripted)
    expect(tab.message).to_be_focused()
    for key in ("Enter", "x", "Shift+Enter", "W", "Enter"):
        tab.page.keyboard.press(key)
    expect(tab.find(".timeline")).to_be_visible()
    tab.page.get_by_role("combobox", name="Model").select_option("alias")
    tab.ask("X")
    assert [each["content"] for each in tab.last_body()["messages"]] == ["x\nW", "XYZ", "X"]
    assert tab.last_body()["model"] == "alias"
    tab.button("New chat").click()
    expect(tab.find(".turn")).to_have_count(0)
    tab.ask("Y")
    assert tab.last_body()["messages"] == [{"role": "user", "content": "Y"}]


@pytest.mark.parametrize("ending", ["Stop", "New chat", "Escape"])
def test_text_streams_until_it_is_stopped_and_the_worker_is_freed(tab, scripted, ending):
    tab.open(scripted)
    tab.send(ENDLESS)
    expect(tab.turn.locator(".answer")).to_contain_text("12345678901")
    request = tab.turn.locator(".origin").inner_text().split()[-1]
    assert scripted.worker("decode")["running"] == 1
    if ending == "Escape":
        tab.page.keyboard.press(ending)
    else:
        tab.button(ending).click()
    (logged,) = wait_for(lambda: scripted.logged(event="answered", request=request))
    assert logged["finish"] == "cancelled"
    scripted.settle()
    expect(tab.message).to_be_focused()
    expect(tab.find(".remark")).to_have_text([] if ending == "New chat" else ["Stopped."])
    tab.ask("W")
    assert len(tab.last_body()["messages"]) == (1 if ending == "New chat" else 3)


def test_the_view_follows_an_answer_unless_the_reader_scrolls_up(tab, scripted):
    tab.page.set_viewport_size(PHONE)
    tab.open(scripted)
    tab.send("line\n" * 9 + ENDLESS)
    scroller, question = tab.find("#scroller"), tab.find(".question")
    expect(question).to_be_attached()
    expect(question).not_to_be_in_viewport()
    tab.page.set_viewport_size(PHONE | {"height": 450})  # as when a keyboard opens
    expect(tab.find(".origin")).to_be_in_viewport()
    height = scroller.evaluate("it => { it.scrollTop = 0; return it.scrollHeight }")
    wait_for(lambda: scroller.evaluate("it => it.scrollHeight") > height + 100)
    assert scroller.evaluate("it => it.scrollTop") == 0


def test_reasoning_is_shown_apart(tab, agent):
    tab.open(agent)
    tab.ask("How is the weather?")
    assert tab.find(".reasoning p, .answer").all_inner_texts() == ["Let me see.", "It is sunny."]
    expect(tab.find("#model")).to_be_hidden()


def test_failures_are_shown_and_left_out_of_the_conversation(tab, scripted):
    tab.allowed_complaint = "status of 400"
    tab.open(scripted)
    tab.send("h")
    expect(tab.turn.get_by_role("alert")).to_contain_text("the worker could not go on")
    expect(tab.turn.locator(".answer")).to_have_text("i#")
    tab.send("long " * 14_000)
    expect(tab.turn.get_by_role("alert")).to_contain_text("the prompt is too long")
    tab.ask("W")
    assert len(tab.last_body()["messages"]) == 1


def test_a_stream_that_is_cut_off_is_a_failure_and_can_be_tried_again(tab, scripted):
    def cut_off(route):
        route.fulfill(body=route.fetch().text().removesuffix("data: [DONE]\n\n"))

    tab.page.route("**/chat/completions", cut_off, times=1)
    tab.open(scripted)
    tab.send("W")
    expect(tab.turn.get_by_role("alert")).to_contain_text("connection was lost")
    tab.button("Try again").click()
    expect(tab.find(".timeline")).to_be_visible()
    expect(tab.find(".answer")).to_have_text(["XYZ"])
    expect(tab.page.get_by_role("alert")).to_have_count(0)


def test_the_key_is_asked_for_and_stays_out_of_urls(tab, locked):
    tab.allowed_complaint = "status of 401"
    tab.open(locked)
    expect(tab.page.get_by_label("API key")).to_be_focused()
    expect(tab.page.get_by_role("alert")).to_have_count(0)
    for wrong in ("鍵", "a guess"):
        tab.give_key(wrong)
        expect(tab.page.get_by_role("alert")).to_contain_text("did not accept that key")
        expect(tab.message).to_be_hidden()
    tab.give_key(KEY)
    expect(tab.message).to_be_focused()
    tab.page.reload()
    tab.ask("?")
    tab.button("Forget key").click()
    expect(tab.page.get_by_label("API key")).to_be_visible()
    assert not any(KEY in each.url for each in tab.requests)


def test_markup_stays_text_and_a_model_with_no_template_continues_it(tab, locked):
    tab.open_with_key(locked)
    expect(tab.find("#hint")).to_contain_text("no chat template")
    question = f"<script>alert(1)</script>{MARKUP}&amp;?"
    tab.ask(question)
    assert tab.last_body()["prompt"] == question
    expect(tab.find(".question")).to_have_text(question)
    expect(tab.find(".answer")).to_have_text(MARKUP)
    expect(tab.find("#model-name")).to_have_text(MARKUP)
    expect(tab.find(".transfer .where")).to_have_text("none needed")
    expect(tab.find("main img, main script")).to_have_count(0)


def test_the_browser_is_told_to_refuse_markup_and_other_origins(tab, scripted):
    tab.allowed_complaint = "TrustedHTML"
    policy = tab.open(scripted).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    sources = {source for rule in policy.split("; ") for source in rule.split()[1:]}
    assert sources == {"'none'", "'self'", "'script'"}
    attempt = "text => { try { document.body.innerHTML = text } catch (e) { return e.name } }"
    assert tab.page.evaluate(attempt, MARKUP) == "TypeError"


def test_a_large_cluster_shows_its_troubles_first_even_on_a_phone(tab, scripted):
    healthy = scripted.worker("decode")
    workers = [healthy | {"id": f"decode-{number:03}"} for number in range(200)]
    down = healthy["links"][0] | {"peer": MARKUP, "transport": None, "reason": "refused"}
    workers[150] |= {"id": MARKUP + "x" * 80, "model": MARKUP, "links": [down], "last_step_s": None}
    workers[170] |= {"draining": True, "running": 3, "waiting": 2, "last_step_s": 0.1}
    workers[170] |= {"pages_in_use": 25, "pages_total": 100}
    latency = {
        "window_s": 60,
        "first_token_ms": {"p50": 41.2, "p99": 1250, "count": 1200},
        "token_gap_ms": {"p50": None, "p99": None, "count": 0},
    }
    faults = {"silent_workers": [MARKUP], "refused_workers": {"old": MARKUP}, "redis": MARKUP * 9}
    tab.page.set_viewport_size(PHONE)
    tab.open_with_status(scripted, workers=workers, latency=latency, **faults)
    expect(tab.find(".worker")).to_have_count(200)
    expect(tab.find("#decode-workers .totals")).to_have_text("200 workers · 3 running · 2 waiting")
    expect(tab.find("#first-token td")).to_have_text(["41 ms", "1.25 s", "1,200"])
    expect(tab.find("#token-gap td")).to_have_text([NOTHING, NOTHING, "0"])
    assert tab.find(".worker .state").all_inner_texts()[:3] == ["link down", "draining", "idle"]
    expect(tab.find(".worker").nth(1).locator("dd")).to_have_text(["3", "2", "25%", "now"])
    tab.find(".links summary").first.click()
    expect(tab.find(".links p").first).to_contain_text(re.compile(f"{MARKUP}: down.*refused"))
    expect(tab.find("#faults p")).to_contain_text([f"{MARKUP} is connected", f"use: {MARKUP}"])
    expect(tab.find("#redis")).to_have_text(MARKUP * 9)
    expect(tab.find("main img")).to_have_count(0)
    tab.ask("unbroken" * 40 + "A")
    assert not tab.scrolls_sideways()


def test_a_worker_is_stalled_only_once_it_has_had_work_for_a_while(tab, scripted):
    worker = scripted.worker("decode") | {"running": 1, "last_step_s": 300}
    tab.page.clock.install()
    status = tab.open_with_status(scripted, workers=[worker])
    expect(tab.find(".worker .state")).to_have_text("working")
    tab.page.clock.fast_forward(11_000)
    expect(tab.find(".worker .state")).to_have_text("no progress")
    expect(tab.find(".last-step")).to_have_text("5 min ago")
    status["workers"] = [worker, scripted.worker("prefill") | {"running": 1}]
    tab.page.clock.fast_forward(1000)
    expect(tab.find(".worker .state")).to_have_text(["working", "may be waiting on prefill"])
    status["workers"] = []
    tab.page.clock.fast_forward(1000)
    expect(tab.find("#health")).to_have_text("No decode worker is ready")
    expect(tab.find(".worker")).to_have_count(0)


def test_the_chosen_model_stays_chosen_while_it_is_away(tab, scripted):
    status = tab.open_with_status(scripted)
    tab.find("#model").select_option("alias")
    status["models"] = [model for model in status["models"] if model["id"] != "alias"]
    expect(tab.find("#context")).to_have_text("not served now")
    expect(tab.find("#model")).to_have_value("alias")


def test_an_outage_is_shown_until_it_is_over(tab, scripted):
    tab.allowed_complaint = "ERR_INTERNET_DISCONNECTED"
    tab.open(scripted)
    expect(tab.find("#health")).to_have_text("Serving")
    tab.page.context.set_offline(True)
    expect(tab.page.get_by_role("alert")).to_contain_text("cannot be reached")
    tab.page.context.set_offline(False)
    expect(tab.find("#health")).to_have_text("Serving")
    expect(tab.page.get_by_role("alert")).to_have_count(0)


def test_a_hidden_tab_does_not_poll(tab, scripted):
    # A headless tab is never hidden, so the page is only told that it is.
    tell = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    tab.open(scripted)
    expect(tab.find("#health")).to_have_text("Serving")
    tab.page.evaluate(tell, True)
    before = len(tab.requests)
    tab.page.wait_for_timeout(1500)
    assert not [each for each in tab.requests[before:] if each.url.endswith("/status")]
    with tab.page.expect_request("**/status"):
        tab.page.evaluate(tell, False)


def test_it_works_behind_a_path_prefix(tab, scripted):
    def strip_prefix(route):
        path = urlsplit(route.request.url).path.removeprefix("/llm")
        route.fulfill(response=route.fetch(url=scripted.url + path))

    tab.page.route("**/llm/**", strip_prefix)
    tab.open(scripted, "/llm/")
    tab.ask("W")
    expect(tab.turn.locator(".answer")).to_have_text("XYZ")
    tab.page.unroute_all(behavior="ignoreErrors")
    tab.page.close()
