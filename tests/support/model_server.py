"""A scripted model server on loopback. It speaks OpenAI's two APIs, and Anthropic's messages.

    with ModelServer(call("get_weather", city="Oslo"), "It rains.") as server:
        model = OpenAIModel("test", base_url=server.url)  # or run a command with `server.env`
        ...
        assert server.requests[1]["messages"][-1]["role"] == "tool"

A reply is text; a dict, sent as JSON text; a `call`; a list of text and calls; a `Reply`, `Chunks` or
`Http`; or a function from the request's body to one of those. `add` queues more. Once the queue is
empty, `default` answers if it is set, and HTTP 400 otherwise. `check` may refuse a request first: see
`strict_providers`.
"""

import json
import re
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

PROMPT_TOKENS, REPLY_TOKENS = 11, 7


@dataclass
class Call:
    name: str
    arguments: str


def call(name, /, **args):
    return Call(name, json.dumps(args))


@dataclass
class Reply:
    """`finish` is "stop", "length" or "content_filter". After `words` words the connection drops, or,
    with `hold`, the stream waits for that event and goes on."""

    text: str = ""
    calls: list = field(default_factory=list)
    thought: str = ""
    finish: str = "stop"
    words: int | None = None
    hold: threading.Event | None = None


@dataclass
class Chunks:
    """Events sent as they are: dicts as JSON, text raw, bytes unframed.

    `DROP` cuts the connection; an `Event` waits."""

    events: list


@dataclass
class Http:
    """A plain response. Text is sent as an API error's message, a dict as JSON, bytes as they are."""

    status: int
    body: object = "Scripted error"
    headers: dict = field(default_factory=lambda: {"Retry-After": "0.01"})


DROP = object()


def chunk(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "reply-1", "object": "chat.completion.chunk", "model": "test", "choices": [choice]}


class ModelServer:
    """`requests` has each request's body; `headers` and `paths` the rest of it, in the same order."""

    def __init__(self, *replies, default=None, check=None):
        self.requests, self.headers, self.paths = [], [], []
        self.default = default
        self.check = check
        self.refusals = []
        self.connections = 0
        self._replies = deque(replies)
        self._ids = count(1)
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.script = self
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/v1"
        self.env = {"PLAIT_MODEL": "test", "OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "sk-scripted-key"}
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, *replies):
        self._replies.extend(replies)

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def http_client(self):
        """A client whose requests, to whatever address, come straight here. It opens no connection."""
        import httpx2

        def respond(request):
            reply = self.answer(request.url.path, request.headers, json.loads(request.content))
            if isinstance(reply, Http):
                return httpx2.Response(reply.status, json=_json_body(reply))
            data = b"".join(map(_frame, reply.events))
            return httpx2.Response(200, content=data, headers={"Content-Type": "text/event-stream"})

        return httpx2.AsyncClient(transport=httpx2.MockTransport(respond), trust_env=False)

    def answer(self, path, headers, body):
        with self._lock:
            self.requests.append(body)
            self.headers.append({name.lower(): value for name, value in headers.items()})
            self.paths.append(path)
            if self.check and (refusal := self.check(path, body)):
                self.refusals.append(refusal.body)
                return refusal
            reply = self._replies.popleft() if self._replies else self.default
        reply = reply(body) if callable(reply) else reply
        if reply is None:
            return Http(400, "ModelServer has no reply left")
        if isinstance(reply, Http | Chunks):
            return reply
        if not isinstance(reply, Reply):
            items = reply if isinstance(reply, list) else [reply]
            texts = [json.dumps(it) if isinstance(it, dict) else it for it in items if type(it) is not Call]
            reply = Reply("".join(texts), [it for it in items if type(it) is Call])
        events = _anthropic_events if "/messages" in path else _openai_events
        events = _responses_events if "/responses" in path else events
        return Chunks(list(events(reply, self._ids)))


def _words(reply, event):
    events = [event(word) for word in re.findall(r"\s*\S+\s*|\s+", reply.text)]
    if reply.words is not None:
        events.insert(reply.words, reply.hold or DROP)
    return events


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _openai_events(reply, ids):
    yield chunk(role="assistant", content="")
    if reply.thought:
        yield chunk(reasoning_content=reply.thought)
    yield from _words(reply, lambda word: chunk(content=word))
    for index, tool in enumerate(reply.calls):
        head = {"id": f"call_{next(ids)}", "type": "function", "function": {"name": tool.name}}
        yield chunk(tool_calls=[{"index": index, **head}])
        for half in _halves(tool.arguments):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
    yield chunk("tool_calls" if reply.calls and reply.finish == "stop" else reply.finish)
    usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": REPLY_TOKENS}
    yield {**chunk(), "choices": [], "usage": {**usage, "total_tokens": PROMPT_TOKENS + REPLY_TOKENS}}
    yield "[DONE]"


def _anthropic_events(reply, ids):
    indexes = count()

    def block(start, deltas):
        index = next(indexes)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            is_delta = isinstance(delta, dict)
            yield {"type": "content_block_delta", "index": index, "delta": delta} if is_delta else delta
        yield {"type": "content_block_stop", "index": index}

    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": 1}
    yield {
        "type": "message_start",
        "message": {"id": "reply-1", "model": "test", "content": [], "usage": usage},
    }
    if reply.thought:
        thought = {"type": "thinking_delta", "thinking": reply.thought}
        signature = {"type": "signature_delta", "signature": "c2lnbmVk"}
        yield from block({"type": "thinking", "thinking": ""}, [thought, signature])
    if words := _words(reply, lambda word: {"type": "text_delta", "text": word}):
        yield from block({"type": "text", "text": ""}, words)
    for tool in reply.calls:
        start = {"type": "tool_use", "id": f"call_{next(ids)}", "name": tool.name, "input": {}}
        halves = [{"type": "input_json_delta", "partial_json": half} for half in _halves(tool.arguments)]
        yield from block(start, halves)
    reasons = {"stop": "tool_use" if reply.calls else "end_turn", "length": "max_tokens"}
    delta = {"stop_reason": {**reasons, "content_filter": "refusal"}.get(reply.finish, reply.finish)}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": REPLY_TOKENS}}
    yield {"type": "message_stop"}


def _responses_events(reply, ids):
    items, status = [], "completed" if reply.finish == "stop" else "incomplete"
    response = {"id": "reply-1", "object": "response", "created_at": 1, "model": "test", "output": []}
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}

    def item(whole, empty, kind, deltas, **place):
        at = {"output_index": len(items)}
        items.append(whole)
        yield {"type": "response.output_item.added", **at, "item": whole | empty}
        for delta in deltas:
            event = {"type": f"response.{kind}.delta", **at, **place, "item_id": whole["id"], "delta": delta}
            yield event if isinstance(delta, str) else delta
        yield {"type": "response.output_item.done", **at, "item": whole}

    yield {"type": "response.created", "response": {**response, "status": "in_progress"}}
    if reply.thought:
        summary = [{"type": "summary_text", "text": reply.thought}]
        whole = {
            "type": "reasoning",
            "id": f"rs_{next(ids)}",
            "summary": summary,
            "encrypted_content": "ZW5j",
        }
        yield from item(whole, {"summary": []}, "reasoning_summary_text", [reply.thought], summary_index=0)
    if words := _words(reply, str):
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        whole = {"type": "message", "id": "msg_1", "role": "assistant", "status": status, "content": content}
        yield from item(whole, {"content": []}, "output_text", words, content_index=0, logprobs=[])
    for tool in reply.calls:
        number = next(ids)
        whole = {
            "type": "function_call",
            "id": f"fc_{number}",
            "call_id": f"call_{number}",
            "name": tool.name,
        }
        whole |= {"arguments": tool.arguments, "status": status if tool is reply.calls[-1] else "completed"}
        yield from item(whole, {"arguments": ""}, "function_call_arguments", _halves(tool.arguments))
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": REPLY_TOKENS}
    usage |= {"total_tokens": PROMPT_TOKENS + REPLY_TOKENS, "output_tokens_details": {"reasoning_tokens": 0}}
    usage |= {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
    response |= {"status": status, "output": items, "usage": usage}
    if status == "incomplete":
        response["incomplete_details"] = {"reason": reply.finish.replace("length", "max_output_tokens")}
    yield {"type": f"response.{status}", "response": response}


def _json_body(reply):
    return {"error": {"message": reply.body}} if isinstance(reply.body, str) else reply.body


def _frame(event):
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.script.connections += 1
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.script.answer(self.path, self.headers, body)
        if isinstance(reply, Http):
            self._send_plain(reply)
        else:
            self._send_stream(reply.events)

    def _send_head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send_plain(self, reply):
        body = _json_body(reply)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(data), **reply.headers}
        self._send_head(reply.status, headers)
        self.wfile.write(data)

    def _send_stream(self, events):
        self._send_head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in events:
            if event is DROP:
                self.close_connection = True
                return
            if isinstance(event, threading.Event):
                event.wait(60)
                continue
            data = _frame(event)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
