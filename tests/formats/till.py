"""An MCP server with one tool: `till.py LOG STAMP`. It logs calls as `steps.World` does."""

import json
import sys

log, stamp = sys.argv[1:]
CHARGE = {"name": "charge", "inputSchema": {"type": "object", "properties": {"what": {"type": "string"}}}}
HELLO = {
    "protocolVersion": "2024-11-05",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "till", "version": "1"},
}

for request in map(json.loads, sys.stdin):
    if request.get("method") == "tools/call":
        what = request["params"]["arguments"]["what"]
        with open(log, "a") as file:
            print(json.dumps([what, ""]), file=file)
        if (what, stamp) == ("held", "old"):
            continue
        reply = {"result": {"content": [{"type": "text", "text": f"{what}={stamp}"}]}}
    elif request.get("method") == "tools/list":
        reply = {"result": {"tools": [CHARGE]}}
    elif request.get("method") == "initialize":
        reply = {"result": HELLO}
    else:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
