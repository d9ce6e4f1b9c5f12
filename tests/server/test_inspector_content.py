"""Markdown, images and files in the inspector's chat."""

import base64

import pytest
from playwright.async_api import expect

from plait.graph import State, StateGraph
from plait.testing import ScriptedModel, tool_call
from plait.types import Blob, Part
from tests.server.harness import echo
from tests.support.graphs import chain, link

pytestmark = pytest.mark.asyncio(loop_scope="module")

# One pixel. The bytes after its end give base64 the two characters in which its alphabets differ.
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
) + bytes([0xFB, 0xFF] * 6)

HAND_OVER = """(element, [how, name, type, content]) => {
    const data = new DataTransfer();
    data.items.add(new File([content], name, { type }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const event = new (how === "paste" ? ClipboardEvent : DragEvent)(how, options);
    return element.dispatchEvent(event) ? "left to the browser" : "taken";
}"""

REPLY = """# Plan
**Bold** and `code`

3. three
4. four

| Item | Price | Code |
|---|--:|---|
| Tea | 4 | xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx |

```html
<b>kept</b>
```

<button class="button primary">Approve</button> ![chart](https://example.com/pixel.png)
[Approve](https://example.com/pay) [run](javascript:alert(1)) [here](v1/sessions) [there](//example.com)
[pay &#x202e;](https://moc.knab.example) <https://bank.example@example.org/>
"""


async def test_markdown_is_rendered_without_html_images_or_controls(visitor, start):
    client = await start(link(StateGraph(State).add_llm_node("reply", ScriptedModel([REPLY])), "reply"))
    await visitor.visit(f"{client.base_url}/")
    await visitor.say("**as typed**")
    await visitor.sees_status("completed")
    await visitor.sees("**as typed**")
    reply = visitor.chat.locator(".markdown")
    await expect(reply.get_by_role("heading")).to_have_text("Plan")
    await expect(reply.locator("strong")).to_have_text("Bold")
    await expect(reply.locator('ol[start="3"] > li')).to_have_text(["three", "four"])
    await expect(reply.get_by_role("cell", name="4")).to_have_css("text-align", "right")
    await expect(reply.locator("pre")).to_have_text("<b>kept</b>")

    await expect(reply).to_contain_text('<button class="button primary">Approve</button>')
    await expect(reply.locator("button, .button, img, b")).to_have_count(0)
    await expect(reply.get_by_role("link")).to_have_text(
        ["Image: chart", "Approve", "pay [U+202E]", "https://bank.example@example.org/"]
    )
    await expect(reply).to_contain_text("@example.org/ (example.org)")
    await expect(reply).to_contain_text("Approve (example.com)")
    await expect(reply).to_contain_text("here (v1/sessions)")

    await visitor.page.set_viewport_size({"width": 400, "height": 700})
    assert await visitor.chat.get_by_role("log").evaluate("log => log.scrollWidth <= log.clientWidth")


async def test_attached_files_reach_the_model_and_all_files_are_shown(visitor, start):
    def draw():
        return Part(inline_data=Blob(data=PNG, mime_type="image/png"))

    page, model = visitor.page, ScriptedModel([tool_call("draw"), "Drawn."])
    client = await start(link(StateGraph(State).add_llm_node("reply", model, "", [draw]), "reply"))
    await visitor.visit(f"{client.base_url}/")
    files = [
        {"name": "dot.png", "mimeType": "image/png", "buffer": PNG},
        {"name": "page.html", "mimeType": "text/html", "buffer": b"<script>alert(1)</script>"},
        {"name": "wrong.txt", "mimeType": "text/plain", "buffer": b"no"},
    ]
    async with page.expect_file_chooser() as chooser:
        await visitor.press("Attach files")
    await (await chooser.value).set_files(files)
    await visitor.press("Remove wrong.txt")
    await visitor.say("Copy this.")
    await visitor.sees("Drawn.")
    await expect(page.get_by_role("list", name="Attached files")).to_have_count(0)

    [first, *_] = await client.runner.session_service.get_events(
        app_name="app",
        user_id=visitor.user,
        session_id=await visitor.chat.get_by_title("Session", exact=True).inner_text(),
    )
    assert [part.text or part.inline_data.data for part in first.content.parts] == [
        "Copy this.",
        PNG,
        files[1]["buffer"],
    ]
    for kind in ("user", "tool"):
        await expect(visitor.chat.locator(f'[data-kind="{kind}"] img')).to_have_js_property("naturalWidth", 1)
    async with page.expect_download() as saved:
        await visitor.press("HTML file, 25 bytes")
    assert (await (await saved.value).path()).read_bytes() == files[1]["buffer"]
    assert (await saved.value).suggested_filename == "file.html"


async def test_files_are_pasted_or_dropped_anywhere_and_none_is_opened(visitor, start):
    page, client = visitor.page, await start(chain(echo))
    await client.say()
    await visitor.open(client)
    await visitor.sees_status("completed")
    attached = page.get_by_role("list", name="Attached files").get_by_role("listitem")
    svg = '<svg xmlns="http://www.w3.org/2000/svg"><image href="pixel.png"/></svg>'
    for count, (where, how, *file) in enumerate(
        [
            ("#message", "paste", "logo.svg", "image/svg+xml", svg),
            ("#graph", "drop", "main.py", "", "print('é')"),
            ("#message", "drop", "run", "application/x.bat", "\0"),
        ],
        1,
    ):
        assert await page.locator(where).evaluate(HAND_OVER, [how, *file]) == "taken"
        await expect(attached).to_have_count(count)
    await visitor.press("Send")
    sent = visitor.chat.locator('[data-kind="user"]').last
    await expect(sent.get_by_role("button")).to_contain_text(["SVG file", "TXT file", "application/x.bat"])
    await expect(sent.locator("img, image")).to_have_count(0)
    async with page.expect_download() as saved:
        await sent.get_by_role("button").last.click()
    assert (await saved.value).suggested_filename == "file.bin"


async def test_file_over_the_servers_limit_is_refused_and_the_draft_stays(visitor, start):
    client = await start(chain(echo), max_body_bytes=4000)
    await visitor.visit(f"{client.base_url}/")
    await visitor.sees_nodes("idle", "echo")
    await visitor.page.get_by_role("textbox", name="Message").fill("see this")
    big = {"name": "big.bin", "mimeType": "application/zip", "buffer": bytes(5000)}
    await visitor.page.locator('[type="file"]').set_input_files(big)
    await visitor.sees("These files come to 5 kB. This server takes up to 3 kB")
    await visitor.press("Send")
    await visitor.sees("You said see this")
