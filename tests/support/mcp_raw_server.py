"""A stdio server with no SDK, which starts at once and can misbehave: `mcp_raw_server.py LOG [QUIRK ...]`.

It writes a line of JSON to LOG for each process, message and call. Like older servers, it ignores a
method that it doesn't know. Its tools come in pages of four, unless $PAGES has the
answers to its requests for a list, in order.
"""

import json
import os
import signal
import sys
import threading
import time

log_path, *quirks = sys.argv[1:]
PAGES = json.loads(os.environ.get("PAGES", "[]"))
NUMBERS = {"a": {"type": "number"}, "b": {"type": "number"}}
SCHEMAS = {name: {} for name in ["crash", "env", "freeze", "grow", "pid", "reply", "sleep", "spawn"]}
SCHEMAS["env"] = {"properties": {"a": {"$ref": "urn:elsewhere"}}}
SCHEMAS["grow"] = {"properties": {"a": {"required": True}}}
SCHEMAS["add"] = {"properties": NUMBERS, "required": ["a", "b"]}
SCHEMAS["orders.find"] = {"properties": {"name": {"type": "string", "pattern": r"^\p{L}+$"}}}


def log(**entry):
    with open(log_path, "a") as file:
        file.write(json.dumps(entry) + "\n")


def send(request, **outcome):
    os.write(1, json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}).encode() + b"\n")


def spawn():
    """Leave two children that ignore SIGTERM and hold the pipes, one of them in a session of its own."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for detach in (False, True):
        if not (child := os.fork()):
            if detach:
                os.setsid()
            time.sleep(60)
            os._exit(0)
        log(process=child)


def work(token, seconds):
    for step in range(int(seconds * 20)):
        report = {"method": "notifications/progress", "params": {"progressToken": token, "progress": step}}
        os.write(1, json.dumps({"jsonrpc": "2.0", **report}).encode() + b"\n")
        time.sleep(0.05)


def call(name, args):
    match name:
        case "reply":
            return args
        case "crash":
            print(args.get("last_words", ""), file=sys.stderr, flush=True)
            os._exit(3)
        case "sleep" | "freeze":
            time.sleep(args["seconds"])
        case "spawn":
            spawn()
        case "grow":
            SCHEMAS["grown"] = {}
    value = {"add": lambda: {"sum": args["a"] + args["b"]}, "pid": os.getpid, "env": os.environ.copy}
    return {"content": [{"type": "text", "text": json.dumps(value.get(name, lambda: name)())}]}


def handle(request):
    method, params = request["method"], request.get("params", {})
    modern = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if "modern" in quirks else {}
    if method == "server/discover" and modern:
        send(request, result={"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **modern})
    elif method == "initialize" and modern:
        send(request, error={"code": -32022, "message": "Unsupported protocol version"})
    elif method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "raw", "version": "1"}}
        send(request, result={"protocolVersion": "2024-11-05", **about})
    elif method == "tools/list" and PAGES:
        page = PAGES.pop(0)
        send(request, **{"result": page} if page else {"error": {"code": -32602, "message": "Bad cursor"}})
    elif method == "tools/list":
        start = int(params.get("cursor", 0))
        tools = [{"name": name, "inputSchema": {"type": "object", **more}} for name, more in SCHEMAS.items()]
        if "typed" in quirks:
            tools = [tool | {"outputSchema": {"type": "object", "required": ["n"]}} for tool in tools]
        more = {"nextCursor": str(start + 4)} if start + 4 < len(tools) or "endless" in quirks else {}
        send(request, result={"tools": tools[start : start + 4], **more, **modern})
    elif method == "tools/call":
        log(call=params["name"])
        if params["name"] == "work":
            work(params["_meta"]["progressToken"], params["arguments"]["seconds"])
        send(request, result=call(params["name"], params.get("arguments", {})) | modern)


log(process=os.getpid())
if "noisy" in quirks:
    print("Starting up...", flush=True)
    os.write(2, b"\xff chatter\n" * 20_000)
if "sleepy" in quirks:
    time.sleep(1.5)
if "stillborn" in quirks:
    sys.exit(f"The key {os.environ['SHOP_API_KEY']} has expired.")
for line in sys.stdin:
    request = json.loads(line)
    log(method=request["method"])
    if request.get("params", {}).get("name") in ("sleep", "work"):
        threading.Thread(target=handle, args=(request,), daemon=True).start()
    elif "mute" not in quirks:
        handle(request)
if "stubborn" in quirks:
    time.sleep(60)
