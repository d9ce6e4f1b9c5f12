"""What one model sees of a conversation that several agents take part in."""

from collections.abc import Iterable, Iterator, Sequence

from plait.events import USER
from plait.types import Content, Part, as_content

_GO_ON = "Go on."

# A message, or a tool call with its result, and where it is in the history. A turn's input has no place,
# since it is sent wherever the history is cut.
Entry = tuple[int | None, tuple[Content, ...]]


def turn_start(messages: Sequence[Content]) -> int | None:
    """Where the latest message that the user sent is."""
    return next((i for i in range(len(messages) - 1, -1, -1) if messages[i].author == USER), None)


def user_message(text: str, original: Content | None = None) -> Content:
    """The user's message with `text` in place of its own. Its images and files stay."""
    if original and input_text(original) == text:
        return original
    files = [part for part in original.parts if part.text is None] if original else []
    return Content(role="user", parts=[Part(text=text), *files], author=USER)


def input_text(message: Content) -> str:
    return "\n".join(part.text for part in message.parts if part.text)


def with_input(messages: Sequence[Content], text: str) -> list[Content]:
    """The messages with `text` in place of this turn's input."""
    start = turn_start(messages)
    if start is None:
        return [*messages, user_message(text)]
    return [*messages[:start], user_message(text, messages[start]), *messages[start + 1 :]]


def view(
    messages: Sequence[Content], speaker: str, user_input: str | None, limit: int | None, recalled: str = ""
) -> list[Content]:
    """The messages of a request. It ends on a user's message, and every tool call in it has its result."""
    start, entries = this_turn(messages, speaker, user_input, recalled)
    turn = flattened(entries)
    first = 0 if limit is None else oldest_turn(messages, start, speaker, limit - len(turn))
    return flattened(seen(messages, first, start, speaker)) + turn


def this_turn(
    messages: Sequence[Content], speaker: str, user_input: str | None, recalled: str
) -> tuple[int, list[Entry]]:
    """Where the current turn starts, and what `speaker` sees of it.

    What others said in this turn before `speaker` first spoke comes ahead of the input, as its context.
    """
    start = turn_start(messages)
    sent = None if start is None else messages[start]
    request = sent if user_input is None else user_message(user_input, sent)
    if request is None or not any(part.text or part.text is None for part in request.parts):
        request = user_message(_GO_ON)
    start = len(messages) if start is None else start
    own = next((i for i in range(start + 1, len(messages)) if _is_own(messages[i], speaker)), len(messages))
    turn: list[Entry] = [*seen(messages, start + 1, own, speaker)]
    if recalled:
        turn.append((None, (as_content(recalled),)))
    if again := list(seen(messages, own, len(messages), speaker)):
        turn += [(None, (sent or request,)), *again]
    if not again or request is not sent or again[-1][1][-1].role == "model":
        turn.append((None, (request,)))
    return start, turn


def oldest_turn(messages: Sequence[Content], end: int, speaker: str, room: int) -> int:
    """Where the whole turns before `end` begin that have at most `room` messages together."""
    for start in range(end - 1, -1, -1):
        if room <= 0:
            break
        if starts_turn(messages[start]):
            room -= len(flattened(seen(messages, start, end, speaker)))
            if room >= 0:
                end = start
    return end


def starts_turn(message: Content) -> bool:
    return message.role != "model" and message.author in (USER, None) and not message.get_function_responses()


def flattened(entries: Iterable[Entry]) -> list[Content]:
    return [message for _, messages in entries for message in messages]


def _is_own(message: Content, speaker: str) -> bool:
    """A reply that names no author was written by a function node, on behalf of whoever reads it."""
    return message.role == "model" and message.author in (speaker, None)


def seen(
    messages: Sequence[Content], start: int, end: int, speaker: str
) -> Iterator[tuple[int, tuple[Content, ...]]]:
    """What `speaker` may see of `messages[start:end]`: its own tool calls, and what everybody said."""
    for index in range(start, end):
        message = messages[index]
        parts, mine = message.parts, message.author in (USER, speaker, None)
        if len(parts) == 1 and parts[0].text and not parts[0].thought:
            plain = True
        elif calls := message.get_function_calls():
            results = messages[index + 1].get_function_responses() if index + 1 < end else []
            if mine and sorted(call.id or "" for call in calls) == sorted(r.id or "" for r in results):
                yield index, (_with_role(message), _with_role(messages[index + 1]))
            continue
        else:
            plain = not message.get_function_responses() and any(part.text != "" for part in parts)
        if plain and mine:
            yield index, (message if message.role in ("user", "model") else _with_role(message),)
        elif plain and (text := message.get_text()):
            yield index, (as_content(f"For context, {message.author} said:\n{text}"),)


def _with_role(message: Content) -> Content:
    role = "model" if message.role in ("model", "assistant") else "user"
    return message if message.role == role else message.model_copy(update={"role": role})
