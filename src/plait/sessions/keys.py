"""The keys that every state has."""

from typing import Final

STATE_KEY_USER_INPUT: Final = "user_input"
STATE_KEY_MESSAGES: Final = "messages"
STATE_KEY_LAST_RESPONSE: Final = "last_response"
STATE_KEY_LAST_RESPONSE_ID: Final = "last_response_id"
STATE_KEY_LAST_TOOL_RESPONSE: Final = "last_tool_response"
STATE_KEY_NODE_RESPONSES: Final = "node_responses"
STATE_KEY_NODE_STRUCTURED: Final = "node_structured"
