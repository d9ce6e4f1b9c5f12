import asyncio
import json

import httpx2
import pytest

from plait.errors import InvalidArgument
from plait.runners import Runner
from plait.server import create_app
from plait.server import serve as serve_app
from plait.sessions import InMemorySessionService, session_service
from tests.server.harness import S, assert_refused, echo, refunds
from tests.support.graphs import agent_of, chain
from tests.support.waiting import until


def app_of(**options):
    return create_app(Runner("app", agent_of(chain(echo)), InMemorySessionService()), **options)


async def assert_no_session(client):
    assert (await client.read("/v1/sessions"))["items"] == []


async def test_a_token_must_be_the_right_one(serve):
    client = await serve(chain(echo), token="s3cret")
    for header in b"", b"Bearer", b"Bearer s3cre", b"Bearer s3crets", b"Basic s3cret", b"Bearer \xe9":
        response = await client.say(headers={"Authorization": header})
        assert_refused(response, 401, "unauthorized", "Authorization: Bearer")
        assert response.headers["WWW-Authenticate"] == "Bearer"
    assert (await client.get("/%761/sessions")).status_code == 401
    assert (await client.get("/healthz")).status_code == 200
    assert (await client.say(headers={"Authorization": "bearer s3cret"})).status_code == 200


async def test_serving_off_loopback_needs_a_token():
    for host in "0.0.0.0", "::", "":
        with pytest.raises(InvalidArgument, match="needs a token"):
            await serve_app(app_of(), host=host, port=0)


@pytest.mark.parametrize(("token", "status"), [(None, 403), ("t", 200)])
async def test_an_app_that_another_server_puts_off_loopback_needs_a_token(token, status):
    # No socket is opened: the transport only tells the app which address it is on.
    transport = httpx2.ASGITransport(app := app_of(token=token))
    async with httpx2.AsyncClient(transport=transport) as client, app.router.lifespan_context(app):
        response = await client.get("http://192.0.2.1/v1/app", headers={"Authorization": "Bearer t"})
    assert response.status_code == status
    assert ("only on the loopback" in response.text) == (token is None)


async def test_a_foreign_host_is_refused(serve):
    client = await serve(chain(echo), hosts=["Agents.test"])
    for host in "other.test", "localhost.other.test", "127.0.0.1.other.test", "agents.test@x", "[::1", "":
        for path in "/", "/healthz", "/v1/sessions":
            assert_refused(await client.get(path, headers={"Host": host}), 403, "forbidden", "--allow-host")
    for host in "localhost:1", "LOCALHOST", "[::1]:80", "agents.test:443":
        assert (await client.get("/v1/sessions", headers={"Host": host})).status_code == 200


async def test_a_foreign_origin_is_refused_and_a_listed_one_gets_cors(serve):
    client, friend = await serve(chain(echo), origins="https://App.test/"), "https://app.test"
    for origin in (
        "https://other.test",
        "null",
        "http://127.0.0.1:1",
        "http://app.test",
        f"{friend}.other.test",
    ):
        preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        for response in (
            await client.say(headers={"Origin": origin}),
            await client.options(S, headers=preflight),
        ):
            assert_refused(response, 403, "forbidden", "--allow-origin")
            assert "Access-Control-Allow-Origin" not in response.headers
    await assert_no_session(client)
    assert (await client.say(headers={"Origin": str(client.base_url).rstrip("/")})).status_code == 200
    assert (await client.say(headers={"Origin": friend})).headers["Access-Control-Allow-Origin"] == friend


async def test_a_listed_origin_passes_its_preflight_and_can_read_a_refusal(serve):
    client = await serve(chain(echo), origins=["https://app.test"], token="t")
    client.headers = {"Origin": "https://app.test"}
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for response, status in (await client.options(f"{S}/runs", headers=asks), 200), (await client.say(), 401):
        assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (
            status,
            "https://app.test",
        )


BAD_BODIES = {
    b"": "required",
    b"{": "not usable JSON",
    b"\xff\xfe": "not usable JSON",
    b"[]": "body",
    b"{}": "either a message or answers",
    b'{"mesage": "hi"}': "mesage",
    b'{"message": ""}': "message",
    b'{"message": 1}': "message",
    b'{"message": "\\ud800"}': "not usable JSON",
    b'{"message": "hi", "answers": {"a": {}}}': "either a message or answers",
    b'{"message": "hi", "abandon": "yes"}': "abandon",
    b'{"message": {"parts": [{}]}}': "exactly one",
    b'{"message": {"parts": [{"function_response": {"name": "x"}}]}}': "function_response",
    b'{"message": {"role": "model", "parts": [{"text": "hi"}]}}': "role",
    b'{"message": {"parts": [{"inline_data": {"data": "!", "mime_type": "a/b"}}]}}': "base64",
    b'{"answers": {}}': "answers",
    b'{"answers": {"a": true}}': "answers.a",
    b'{"answers": {"a": {"b": NaN}}}': "not usable JSON",
    b'{"answers": {"a": {"b": %s}}}' % (b"9" * 5000): "not usable JSON",
    b'{"answers": {"a": {"b": %s}}}' % (b"[" * 100 + b"]" * 100): "nested",
    b"[" * 100_000 + b"]" * 100_000: "nested too deeply",
    b'{"a":' * 100_000: "nested too deeply",
}


async def test_a_bad_body_gets_422_with_its_cause_and_changes_nothing(serve):
    client = await serve(chain(echo))
    for body, says in BAD_BODIES.items():
        assert_refused(await client.post(f"{S}/runs", content=body), 422, "invalid", says)
    assert_refused(await client.say(at=S + "s" * 128), 422, "invalid", "1 to 128 characters")
    assert_refused(await client.say(at=f"{S}%00"), 422, "invalid", "control characters")
    assert_refused(await client.say(at=f"{S}%E9"), 422, "invalid", "UTF-8")
    assert_refused(await client.get("/v1/approvals?user=%E9"), 422, "invalid", "UTF-8")
    assert_refused(
        await client.say(headers={"Idempotency-Key": "k" * 129}), 422, "invalid", "idempotency key"
    )
    await assert_no_session(client)


async def test_an_answer_of_any_depth_is_taken_or_refused_and_never_breaks_the_session(serve):
    client = await serve(refunds())
    [question] = (await client.say()).json()["interrupts"]
    for depth in range(70, 0, -1):
        response = await client.answer(question["id"], {"ok": json.loads("[" * depth + "]" * depth)})
        if response.status_code != 422:
            break
    assert 40 < depth < 70
    assert response.json()["status"] == "completed"
    assert (await client.read(f"{S}/events"))["items"][-1]["outcome"] == "completed"


async def test_a_body_with_a_byte_order_mark_or_curl_s_default_type_is_read(serve):
    client, form = await serve(chain(echo)), {"Content-Type": "application/x-www-form-urlencoded"}
    response = await client.post(f"{S}/runs", content='\ufeff{"message": "é"}\r\n'.encode(), headers=form)
    assert response.json()["text"] == "You said é"


async def test_a_body_over_the_limit_gets_413_before_it_has_all_come(serve):
    client = await serve(chain(echo), max_body_bytes=100)
    assert_refused(await client.post(f"{S}/runs", content=b" " * 101), 413, "too_large", "limit of 100 bytes")
    for rest in (
        "Content-Length: 999999999999\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n" + "1\r\n \r\n" * 101,
    ):
        reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
        writer.write(f"POST {S}/runs HTTP/1.1\r\nHost: localhost\r\n{rest}".encode())
        reply = await asyncio.wait_for(reader.readuntil(b"}"), 30)
        writer.close()
        assert reply.startswith(b"HTTP/1.1 413")
        assert b"limit of 100 bytes" in reply

    async def chunks():
        yield b'{"message": '
        yield b'"hi"}'.ljust(88)

    assert (await client.post(f"{S}/runs", content=chunks())).json()["text"] == "You said hi"


async def test_unknown_routes_and_methods_get_a_message(serve):
    client = await serve(chain(echo), inspector=False)
    assert_refused(await client.get("/"), 404, "not_found", "Not Found")
    assert_refused(await client.put(S), 405, "method_not_allowed", "Not Allowed")


async def test_a_database_that_fails_gives_503(serve, tmp_path, caplog):
    (file := tmp_path / "sessions.db").write_text("This is no database. " * 100)
    client = await serve(chain(echo), session_service(str(file)))
    refused, health = await asyncio.gather(client.say(), client.get("/healthz"))
    assert (refused.status_code, refused.json()["code"], refused.headers["Retry-After"]) == (
        503,
        "storage",
        "1",
    )
    assert (health.status_code, health.json()["detail"]) == (503, "The database doesn't answer.")

    async def logged():
        return "Can't look for work that is due" in caplog.text

    await until(logged)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"token": ""}, "token"),
        ({"token": "two words"}, "token"),
        ({"hosts": ["https://a.test"]}, "not a host's name"),
        ({"origins": ["*"]}, "not an origin"),
        ({"origins": ["https://a.test/page"]}, "not an origin"),
        ({"max_runs": 0}, "max_runs"),
        ({"drain_seconds": -1}, "drain_seconds"),
    ],
)
def test_a_wrong_setting_is_refused(options, says):
    with pytest.raises(InvalidArgument, match=says):
        app_of(**options)
