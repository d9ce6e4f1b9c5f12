"""What to try after a server refuses a request: the fallback for all that the profiles don't know."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, get_args

from plait.models.base import LlmRequest
from plait.models.failures import TOO_LONG
from plait.models.fitting.items import Item, files_key, keyed_items
from plait.models.fitting.request import FittedRequest, Knowledge
from plait.models.messages import is_file, result_text
from plait.models.profiles import THINKING_LEVELS, ModelProfile, Setting

_UNSUPPORTED = (
    "unsupported|n.t support|deprecated|unrecognized|unknown|unexpected|not (permitted|allowed|enabled)"
    "|extra.(input|forbidden)|may only be|only .* (is|are) (allowed|supported)|must be (verified|unset)"
)
_SETTINGS = {name: name for name in get_args(Setting)} | {"stop_sequences": r"stop(_sequences)?"}
# Fields that Plait adds of its own accord, and how a refusal names each.
_FIELDS = {
    "stream_options": "stream_options|include_usage",
    "reasoning_content": "reasoning_content",
    "reasoning_details": "reasoning_details",
    "reasoning": r"(?<=['\"`.])reasoning(?=['\"`:])",
    "extra_content": "extra_content",
    "cache_control": "cache_control",
    "include": r"(?<=['\"`])include(?=['\"`])|encrypted.content",
    "summary": r"reasoning.summar(y|ies)",
    "display": "display",
}
# What a refusal in these words says of the server.
_FACTS: tuple[tuple[str, dict[str, Any]], ...] = (
    (r"v1/responses", {"api": "responses"}),
    (r"^(?=.*\bmax_tokens\b).*\buse .?max_completion_tokens", {"max_tokens_field": "max_completion_tokens"}),
    (r"temperature.*top_p.*cannot both", {"temperature_with_top_p": False}),
    (
        r"reasoning_content.*(passed back|is missing)|missing.*reasoning_content",
        {"required_reasoning_field": "reasoning_content"},
    ),
    (r"missing.*thought.?signature", {"placeholder_signature": "skip_thought_signature_validator"}),
    (r"between_tools", {"thinking_off": "between_tools"}),
    (r"thinking.type.enabled.*not supported", {"thinking_budget": False}),
    (r"adaptive thinking is not supported", {"thinking_levels": ("none",), "thinking_budget": True}),
    (r"^(?=.*thinking).*tool.choice", {"forces_tools_while_thinking": False}),
    (r"tool.choice", {"tool_choices": frozenset({"none", "required"})}),
    (r"tool.choice", {"tool_choices": frozenset({"none"})}),
    (r"tool.choice", {"tool_choices": frozenset()}),
    (r"(call|use).?id|(call|use)s?\W+\d*\W*id\b", {"call_id_pattern": "[a-zA-Z0-9]{9}"}),
    (r"role .?user.? after role .?tool", {"user_after_tool": False}),
    (r"must alternate|(first|start|begin).* user", {"user_first": True, "user_after_tool": False}),
    (r"system role.*not supported|developer instruction|not support .?system", {"system_role": False}),
    (r"(without|must define) .?tools|toolConfig", {"calls_without_tools": False}),
)
_FORMAT = (
    r"response.format|(text|output)\.format|output.config.format|json.?(schema|object|mode)|structured.output"
)
_SCHEMA = r"schema|strict|grammar|parameters|function.declaration"
_FILES = r"image|\bfiles?\b|file_|document|pdf|audio|video|media|multimodal|vision|content must be a string"
_THOUGHTS = r"signature|encrypted|thinking.? block|reasoning|redacted_thinking"
_FLAGGED = r"content.?(filter|policy|management)|usage polic|invalid_prompt|flagged|inappropriate"
_HISTORY = r"messages\W+\d|input\W+\d|contents\W+\d|tool.(call|use|result)|function.(call|response)"
# A shorter item is not worth cutting.
_LONG = 4000


def repairs(request: LlmRequest, sent: FittedRequest, known: Knowledge, words: str) -> Iterator[Knowledge]:
    """Ways to answer a refusal in these `words`, the likeliest and least harmful first.

    Many would change nothing in this request. The caller takes the first that does.
    """

    def says(pattern: str) -> bool:
        return re.search(pattern, words, re.IGNORECASE | re.DOTALL) is not None

    if not says(TOO_LONG):
        for facts in _profile_facts(sent, known.profile, words, says):
            yield replace(known, profile=known.profile.model_copy(update=facts))
        for fallbacks in _schema_fallbacks(sent, says):
            yield replace(known, fallbacks={**known.fallbacks, **fallbacks})
    for cuts in _history_cuts(request, known, says):
        yield replace(known, cuts={**known.cuts, **cuts})


def _profile_facts(
    sent: FittedRequest, profile: ModelProfile, words: str, says: Callable[[str], bool]
) -> Iterator[dict[str, Any]]:
    yield from (facts for pattern, facts in _FACTS if says(pattern))
    if says(_UNSUPPORTED):
        for name, pattern in _SETTINGS.items():
            if says(rf"\b({pattern})\b"):
                field = "unsupported_while_thinking" if says("when thinking") else "unsupported_settings"
                yield {field: getattr(profile, field) | {name}}
        for name, pattern in _FIELDS.items():
            if says(rf"\b({pattern})\b"):
                yield {"unsupported_fields": profile.unsupported_fields | {name}}
    thinking = sent.config.thinking_config
    about_level = says(r"effort|thinking.type|support (thinking|reasoning)") and not says("v1/responses")
    if thinking and about_level:
        named = re.findall(r"['\"`](\w+)\\?['\"`]", words)
        others = [
            level for level in profile.thinking_levels or THINKING_LEVELS if level != thinking.thinking_level
        ]
        if listed := tuple(level for level in others if level in named):
            yield {"thinking_levels": listed}
        if thinking.thinking_level in named or says("thinking.type.disabled"):
            yield {"thinking_levels": tuple(others)}
        yield {"thinking_levels": ()}


def _schema_fallbacks(sent: FittedRequest, says: Callable[[str], bool]) -> Iterator[dict[int, int]]:
    output = {sent.output.key: sent.output.form + 1} if sent.output else {}
    if says(_FORMAT) and not says(r"tools\W+\d|for function"):
        yield output
    if says(_SCHEMA):
        for position, tool in enumerate(sent.tools):
            if says(rf"(tools|declarations)\W+{position}\b|(function|tool)\W+{re.escape(tool.name)}\b"):
                # A server that has no strict mode at all names each tool in turn.
                if says(
                    r"\bstrict\W.{0,40}(unsupported|not supported|not permitted)|(unknown|support)\D*strict"
                ):
                    break
                yield {tool.key: tool.form + 1}
        yield {tool.key: 1 for tool in sent.tools if tool.strict}
        yield output


def _history_cuts(
    request: LlmRequest, known: Knowledge, says: Callable[[str], bool]
) -> Iterator[dict[int, int]]:
    old = [(key, item) for key, item in keyed_items(request.contents) if not item.new]
    if says(TOO_LONG):
        sizes = {key: known.cuts.get(key, _length(item)) for key, item in old}
        if (longest := max(sizes.values(), default=0)) > _LONG:
            yield {key: longest // 4 for key, size in sizes.items() if size > longest // 4}
    if says(_FILES) or says(TOO_LONG):
        # A file that a model has replied to is the less likely cause.
        yield _files([(key, item) for key, item in old if not item.answered])
        yield _files(old)
    if says(TOO_LONG):
        return
    if says(_THOUGHTS):
        yield {key: 0 for key, item in old if item.part.thought}
    if says(_FLAGGED):
        yield {key: 0 for key, item in old if item.abandoned and not item.part.function_response}
        # In its own turn a flagged result is an error, as a flagged message is.
        unread = [(key, item) for key, item in old if item.earlier and not item.answered]
        yield {key: 0 for key, item in unread if item.part.function_response}
    if says(_HISTORY):
        yield {key: 0 for key, item in old if item.earlier and item.part.function_call}
        yield _files(old)


def _length(item: Item) -> int:
    if result := item.part.function_response:
        return len(result_text(result))
    return 0 if item.part.thought else len(item.part.text or "")


def _files(items: list[tuple[int, Item]]) -> dict[int, int]:
    cuts = {key: 0 for key, item in items if is_file(item.part)}
    results = [
        key for key, item in items if item.part.function_response and item.part.function_response.parts
    ]
    return cuts | dict.fromkeys(map(files_key, results), 0)
