"""The page at /, in headless Chromium. Each test leaves a screenshot in its temporary folder."""

import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.harness import PATIENCE_S, serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [
    pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium: apt-get install chromium"),
    pytest.mark.xdist_group("page"),
]
REPLY = """\
## The headrace
It carries water **to** the wheel; the *tailrace* takes it away. See `flow_rate` and [a map](https://example.test/map).

1. Open the sluice
   - slowly
   - with snake_case_care
2. Watch 2 * 3 * 4 buckets fill

```python
if head < 2 and flow > 0:
    print("<b>undershot</b>")
```

| Wheel | Head |
|---|---|
| Overshot | 4 m |

> Water that has passed will not turn the mill.
"""
HOSTILE = '<img src=x onerror="window.hit=1"><script>window.hit=1</script> [a](javascript:alert(1)) ![b](URL/spy.png)'


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


@pytest.fixture
def page(browser, tmp_path):
    with browser.new_page(viewport={"width": 1200, "height": 900}) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda note: faults.append(note.text) if "Content Security Policy" in note.text else None)
        yield page
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        assert not faults


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_streams_markdown_and_folds_the_reasoning(page, site, engine):
    cut = REPLY.index("    print")
    engine.say("A mill, then.</think>", REPLY[:cut], gate := threading.Event(), REPLY[cut:])
    page.goto(site.url)
    say(page, "What is a headrace?")
    expect(page.locator(".answer pre")).to_contain_text("if head < 2")
    gate.set()
    expect(page.locator("footer")).to_contain_text("tokens")
    found = {
        tag: page.locator(f".answer {tag}").all_text_contents() for tag in ("h2", "strong", "em", "ol ul li", "td")
    }
    assert found == {
        "h2": ["The headrace"],
        "strong": ["to"],
        "em": ["tailrace"],
        "ol ul li": ["slowly", "with snake_case_care"],
        "td": ["Overshot", "4 m"],
    }
    expect(page.get_by_text("A mill, then.")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.get_by_text("A mill, then.")).to_be_visible()
    say(page, "Thanks")
    expect(page.locator("footer").nth(1)).to_contain_text("tokens")
    generated = [*engine.jobs[0].request.prompt, *engine.jobs[0].sent]
    assert engine.request.prompt[: len(generated)] == generated


def test_model_text_stays_text_and_nothing_else_is_requested(page, site, engine):
    text, urls = HOSTILE.replace("URL", site.url), []
    page.on("request", lambda request: urls.append(request.url))
    engine.say(f"{text}</think>{text}\n\n{'>' * 3000} deep")
    page.goto(site.url)
    say(page, text)
    expect(page.locator("footer")).to_contain_text("tokens")
    expect(page.locator(".answer")).to_contain_text(text[: text.index(" ![")])
    assert page.locator("#log img, #log script, #log a[href^=javascript]").count() == 0
    assert page.evaluate("window.hit") is None
    assert all(url.startswith(site.url) and "spy" not in url for url in urls)


def test_stop_cancels_the_work_and_errors_are_shown(page, site, engine):
    page.emulate_media(color_scheme="dark")
    engine.say("</think>Once upon", threading.Event())
    engine.say(RuntimeError())
    page.goto(site.url)
    say(page, "A story")
    expect(page.locator(".answer")).to_have_text("Once upon")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("footer")).to_have_text("Stopped")
    assert engine.jobs[0].cancelled.wait(PATIENCE_S)
    say(page, "Go on")
    expect(page.locator("footer.error")).to_contain_text("failed")
    expect(page.get_by_label("Message")).to_have_value("Go on")


def test_the_live_view_asks_for_the_key_and_shows_where_experts_are(page, engine):
    page.set_viewport_size({"width": 420, "height": 700})
    with serving(engine, api_key="sesame") as site:
        page.goto(site.url)
        page.get_by_label("API key").fill("sesame")
        places = b"".join(engine.placement())
        expect(page.locator("#legend")).to_contain_text(f"Lane 2 (cuda:1): {places.count(2):,}")
        expect(page.locator("#lanes")).to_contain_text("experts 6.0 GiB")
        expect(page.locator("#lanes")).to_contain_text("80%")
        reds = page.evaluate("[...placement.getContext('2d').getImageData(0, 0, 512, 1).data]")[::4]
        assert len(set(zip(places, reds, strict=False))) == len(set(reds)) == 3
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
    expect(page.get_by_role("status")).to_have_text("The server does not answer")
