"""A history as one model takes it: its files, its tool calls and the order of its roles."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import pairwise
from typing import Any

from plait.models.failures import Unusable
from plait.models.fitting.items import Item, files_key, items, keyed_items, readable
from plait.models.messages import as_json, is_file, is_url, result_text
from plait.models.profiles import ModelProfile
from plait.types import Content, FunctionResponse, Part, as_content

_NAME_LENGTH = 64


def fit_history(
    contents: Sequence[Content],
    profile: ModelProfile,
    cuts: Mapping[int, int],
    tool_names: Collection[str],
    changes: list[str],
) -> list[Content]:
    """Messages whose roles alternate and that end on the user's. Each call's result is in the next message."""
    parts: list[list[Part]] = [[] for _ in contents]
    for item in _repaired(contents, cuts, changes) if cuts else items(contents):
        parts[item.index].append(_with_readable_files(item.part, item.new, profile, changes))
    turns: list[Content] = []
    for content, own in zip(contents, parts, strict=True):
        role = "model" if content.role == "model" else "user"
        if not (tool_names or profile.calls_without_tools):
            own = [told for part in own if not part.thought for told in _narrated(part)]
        if role == "user":
            own = [part for part in own if not part.thought and not _is_only_signature(part)]
        elif not any(part.function_call or (part.text and not part.thought) for part in own):
            # A model that stayed silent. Providers refuse an empty message.
            continue
        if turns and turns[-1].role == role:
            turns[-1].parts.extend(own)
        else:
            turns.append(Content(role=role, parts=own))
    if not turns or turns[-1].role == "model":
        turns.append(Content(role="user"))
    if turns[0].role == "model" and profile.user_first:
        turns.insert(0, as_content("(earlier messages are left out)"))
    used_ids: set[str] = set()
    for before, turn in pairwise([Content(), *turns]):
        if turn.role == "user":
            _pair_calls(before, turn, profile, tool_names, used_ids)
            turn.parts = turn.parts or [Part(text="(empty message)")]
    return turns


def _is_only_signature(part: Part) -> bool:
    return not (part.text or part.function_response or part.function_call or is_file(part))


def _repaired(contents: Sequence[Content], cuts: Mapping[int, int], changes: list[str]) -> Iterator[Item]:
    """The items, with those that the server has refused shortened, told as text, or left out."""
    for key, item in keyed_items(contents):
        part, keep = item.part, None if item.new else cuts.get(key)
        result = part.function_response
        if result and result.parts and files_key(key) in cuts:
            changes.append(f"it refused the files from the tool {result.name}, so a note stands in for them")
            result = result.model_copy(update={"parts": [_note(file) for file in result.parts]})
            item.part = Part(function_response=result)
        if keep is None:
            pass
        elif part.thought:
            changes.append("it refused its earlier reasoning, so that is left out")
            continue
        elif part.function_call:
            changes.append("it refused earlier tool calls, so they are told as text")
            item.part = _narrated(part)[0]
        elif result and not keep:
            changes.append(f"it refused a result of the tool {result.name}, so a note stands in for it")
            note = {"response": {"result": "[Left out, as you can't be sent it.]"}, "parts": None}
            item.part = Part(function_response=result.model_copy(update=note))
        elif result:
            changes.append(
                f"a result of the tool {result.name} is too long for it, so only its start is sent"
            )
            response = {"result": _shortened(result_text(result), keep)}
            item.part = Part(function_response=result.model_copy(update={"response": response}))
        elif part.text and keep:
            changes.append("an earlier message is too long for it, so only its start is sent")
            item.part = Part(text=_shortened(part.text, keep))
        else:
            changes.append(f"it refused {_described(part)} in the history, so a note stands in for it")
            item.part = _note(part)
        yield item


def _shortened(text: str, keep: int) -> str:
    return f"{text[:keep]}\n[The other {len(text) - keep:,} characters are left out: they did not fit.]"


def _file_type(part: Part) -> str | None:
    file = part.inline_data or part.file_data
    return file.mime_type if file else None


def _described(part: Part) -> str:
    if not is_file(part):
        return "a message"
    return f"a file of the type {kind}" if (kind := _file_type(part)) else "a file"


def _note(part: Part) -> Part:
    return Part(text=f"[Left out, as you can't be sent it: {_described(part)}.]")


def _with_readable_files(part: Part, new: bool, profile: ModelProfile, changes: list[str]) -> Part:
    """A file that the model can't read is an error when it is sent, and a note from then on."""
    if (result := part.function_response) and result.parts:
        said = [readable(file) for file in result.parts if is_file(file) or file.text]
        files = [_with_readable_files(file, False, profile, changes) for file in said]
        return Part(function_response=result.model_copy(update={"parts": files}))
    if not is_file(part) or not (problem := _why_unreadable(part, profile)):
        return part
    if new:
        raise Unusable(problem)
    changes.append(f"it can't read {_described(part)} in the history, so a note stands in for it")
    return _note(part)


def _why_unreadable(part: Part, profile: ModelProfile) -> str | None:
    kind = _file_type(part)
    if not profile.file_types:
        return "it reads only text, not images or other files"
    if kind and not kind.startswith(profile.file_types):
        return f"it reads text and {', '.join(it + '*' * it.endswith('/') for it in profile.file_types)}, not {kind}"
    if not part.file_data:
        return None
    if not is_url(part.file_data.file_uri):
        return None if profile.file_ids else "it takes no file by its id; send it with Part.from_bytes"
    if not (kind or "image/png").startswith(profile.url_types):
        fetched = "only images" if profile.url_types == ("image/",) else "no such file"
        return f"it fetches {fetched} by address; send the {kind or 'file'} with Part.from_bytes"
    return None


def _narrated(part: Part) -> list[Part]:
    if call := part.function_call:
        return [Part(text=f"[Called the tool {call.name} with {as_json(call.args)}]")]
    if result := part.function_response:
        return [Part(text=f"[The tool {result.name} returned {result_text(result)}]"), *(result.parts or ())]
    return [part]


def _pair_calls(
    reply: Content, turn: Content, profile: ModelProfile, tool_names: Collection[str], used_ids: set[str]
) -> None:
    """Give each call of `reply` a valid name, a valid id of its own, and one result at the start of `turn`."""
    unmatched = turn.get_function_responses()
    results: list[Part] = []
    for position, part in enumerate(reply.parts):
        if not (call := part.function_call):
            continue
        found = next((i for i, result in enumerate(unmatched) if result.id == call.id), None)
        missing = FunctionResponse(response={"error": "The call ended without a result."})
        result = missing if found is None else unmatched.pop(found)
        call_id = call.id or ""
        while call_id in used_ids or not re.fullmatch(profile.call_id_pattern, call_id, re.ASCII):
            # Nine letters and digits suit every provider.
            call_id = sha256(call_id.encode(errors="replace")).hexdigest()[:9]
            if call_id not in used_ids:
                break
        used_ids.add(call_id)
        name = call.name
        if name not in tool_names:
            name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:_NAME_LENGTH] or "unnamed"
        update: dict[str, Any] = {"id": call_id, "name": name}
        if (call.id, call.name) != (call_id, name):
            reply.parts[position] = part.model_copy(update={"function_call": call.model_copy(update=update)})
        results.append(Part(function_response=result.model_copy(update=update)))
    orphans = [Part(function_response=result) for result in unmatched]
    others = [part for part in turn.parts if not part.function_response]
    turn.parts = results + [told for part in orphans + others for told in _narrated(part)]
