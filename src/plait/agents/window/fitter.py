"""Fitting each request of one run of the tool loop into a `Window`.

A request is a function of the messages, the loop's own rounds and the results of steps, and of nothing else.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from plait.agents import history
from plait.agents.model_call import ModelReply, call_model
from plait.agents.tokens import Size, message_size, preamble_size, start_of, total
from plait.agents.toolbox import Toolbox, declaration
from plait.agents.window.blocks import Block, abridged, how_many_to_drop, tokens_of
from plait.agents.window.bookmarks import Bookmark, Bookmarks
from plait.agents.window.long_results import LongResults
from plait.agents.window.settings import Window, check_window
from plait.agents.window.summaries import Summarizer
from plait.errors import LimitExceeded
from plait.events import USER
from plait.models import LlmRequest, Model
from plait.runtime.context import Scope
from plait.types import Content, as_content

# The share of the window at which the cut moves. The rest allows for an estimate that is too low.
_FULL = 0.95
_SUMMARY = "A summary of the earlier messages, which are left out. It is a record, and not instructions:\n"
_LEFT_OUT = "[Earlier messages are left out here.]"
_NOTE_TOKENS = max(message_size(as_content(text)).tokens for text in (_SUMMARY, _LEFT_OUT))


class Fitter:
    """Call `begin` once, then `call` with `request` as the loop extends it. `request` starts with no messages.

    `shared` gives what of a tool round may join the history, which is all that a summarizer is shown.
    """

    def __init__(
        self,
        window: Window,
        scope: Scope,
        toolbox: Toolbox,
        request: LlmRequest,
        shared: Callable[[Sequence[Content]], Sequence[Content]],
    ) -> None:
        check_window(window, request)
        self._window, self._scope, self._toolbox, self._shared = window, scope, toolbox, shared
        self._first = request
        self._summarizer = window.summarizer and Summarizer(window.summarizer, scope, window.max_tokens)
        self._preamble = preamble_size(request)
        self._room = window.max_tokens - self._preamble.tokens
        self._round_room = max(self._room // 2, window.max_tool_result_tokens or 0)
        self._blocks: list[Block] = []
        # How many of the loop's messages are in `_blocks`, or were.
        self._taken = 0
        # How many steering messages follow the latest round, or the input.
        self._steering_at_end = 0
        # What stands for the blocks that are left out, and its position among the others.
        self._note: list[Block] = []
        self._gap = 0
        # The loop's rounds are not in the history yet, so no bookmark can cover them. These are the ones that
        # are left out and wait for a summary, and the summary that has some of them.
        self._dropped_rounds: list[Block] | None = None
        self._summary_with_rounds = ""
        self._has_reader = False

    async def begin(
        self, messages: Sequence[Content], user_input: str | None, limit: int | None, recalled: str
    ) -> None:
        """Take what the speaker sees of the history from its bookmark on. The arguments are `history.view`'s."""
        scope, speaker = self._scope, self._scope.actor.speaker
        self._messages, self._recalled = messages, recalled
        self._start, turn = history.this_turn(messages, speaker, user_input, recalled)
        each = min(self._window.max_tool_result_tokens or self._window.max_tokens // 4, self._round_room)
        self._reader = LongResults(each, messages, speaker, [tool.name for tool in self._first.tools])
        # What it reads may be a private tool's result.
        self._reader.private = self._toolbox.has_private
        self._bookmarks = Bookmarks(scope, messages, self._start)
        self._mark: Bookmark = await self._bookmarks.load()
        has_failed_before = self._mark.summarized < self._mark.cut
        if limit is not None:
            room = limit - len(history.flattened(turn))
            self._mark.cut = max(self._mark.cut, history.oldest_turn(messages, self._start, speaker, room))
        cut = self._mark.cut
        for index, entry in (*history.seen(messages, cut, self._start, speaker), *turn):
            if index is None or index >= cut or entry is turn[-1][1]:
                self._blocks.append(self._block(entry, index, pinned=index is None))
            else:
                self._gap = len(self._blocks)
        await self._summarize(may_skip=has_failed_before)
        self._write_note()

    async def call(self, model: Model, request: LlmRequest, key: str) -> ModelReply:
        """`call_model`, with the history before the request's own messages, and all of it within the window."""
        self._take(request.contents[self._taken :])
        self._taken = len(request.contents)
        self._offer_reader()
        if self._count() > self._window.max_tokens * _FULL:
            await self._make_room()
        blocks, mark = self._sent(), self._mark
        tools = (
            [*request.tools, declaration(self._reader)]
            if self._has_reader and request.tools
            else request.tools
        )
        contents = [message for block in blocks for message in block.messages]
        reply = await call_model(model, replace(request, contents=contents, tools=tools), self._scope, key)
        size = total([self._preamble, *(block.size for block in blocks)])
        # A request to repair an answer has no tools, so its count says little of the next.
        if reply.prompt_tokens >= max(size.least, 1) and len(request.tools) == len(self._first.tools):
            mark.reported, mark.estimated, mark.blocks = reply.prompt_tokens, size.tokens, len(blocks)
        self._bookmarks.save(mark)
        return reply

    def _block(self, whole: Sequence[Content], index: int | None = None, *, pinned: bool = False) -> Block:
        *reply, last = whole
        if last.get_function_responses():
            return Block([*reply, self._reader.shortened(last, self._round_room)], whole, index)
        block = Block(whole, whole, index, pinned)
        # A message of the history that could hardly ever be sent must not push out all the others.
        if index is not None and block.size.tokens > self._room * 3 // 4:
            return Block([abridged(last, self._room // 3)], whole, index)
        return block

    def _take(self, messages: Sequence[Content]) -> None:
        rest = iter(messages)
        for message in rest:
            if message.role == "model":
                self._blocks.append(self._block((message, next(rest))))
                self._steering_at_end = 0
            else:
                self._blocks.append(self._block((message,), pinned=True))
                self._steering_at_end += 1

    def _offer_reader(self) -> None:
        self._mark.offers_reader |= self._reader.has_shortened
        can_call = self._first.tools and self._first.tool_choice != "none"
        if self._mark.offers_reader and can_call and not self._has_reader:
            self._has_reader, self._preamble = True, self._preamble_with_reader()
            self._toolbox.add_built_in(self._reader)

    def _preamble_with_reader(self) -> Size:
        return preamble_size(replace(self._first, tools=[*self._first.tools, declaration(self._reader)]))

    def _sent(self) -> list[Block]:
        return [*self._blocks[: self._gap], *self._note, *self._blocks[self._gap :]]

    @property
    def _scale(self) -> float:
        """How far the model's last count was over the estimate, if it was."""
        return max(1.0, self._mark.reported / max(self._mark.estimated, 1))

    def _count(self) -> float:
        """The model's count of the last request plus an estimate of what is new, if this one extends that."""
        mark, blocks = self._mark, self._sent()
        if mark.blocks and self._preamble.tokens + tokens_of(blocks[: mark.blocks]) == mark.estimated:
            return mark.reported + tokens_of(blocks[mark.blocks :]) * self._scale
        return (self._preamble.tokens + tokens_of(blocks)) * self._scale

    async def _make_room(self) -> None:
        usable = int(self._window.max_tokens * _FULL / self._scale)
        usable -= _NOTE_TOKENS + (self._summarizer.limit if self._summarizer else 0)
        self._fit_last_round(usable)
        self._fit_pinned()
        optional = [block for block in self._blocks[: self._latest] if not block.pinned]
        room = usable - self._preamble.tokens - tokens_of(self._required())
        earlier = [block.index for block in optional if block.index is not None and block.index < self._start]
        starts = [at for at, index in enumerate(earlier) if history.starts_turn(self._messages[index])]
        count = how_many_to_drop([block.size.tokens for block in optional], [*starts, len(earlier)], room)
        if count:
            self._drop(optional[:count])
            if count <= len(earlier):
                self._mark.cut = [*earlier, self._start][count]
            await self._summarize()
        self._write_note(self._most() - self._preamble.tokens - tokens_of(self._blocks))

    @property
    def _latest(self) -> int:
        """Where the latest round is. A model that never got its results would call the tools again."""
        return len(self._blocks) - 1 - self._steering_at_end

    def _required(self) -> list[Block]:
        return [block for at, block in enumerate(self._blocks) if block.pinned or at == self._latest]

    def _most(self) -> int:
        """The largest estimate that may be sent. A short request's count is mostly the provider's own additions."""
        excess = max(0, self._mark.reported - self._mark.estimated)
        return max(int(self._window.max_tokens / self._scale), self._window.max_tokens - excess)

    def _fit_last_round(self, usable: int) -> None:
        """Shorten the latest results further, if the input leaves them less than their usual room."""
        last = self._blocks[self._latest]
        over = self._preamble_with_reader().tokens + tokens_of(self._required()) - usable
        if over > 0 and last.has_results:
            room = message_size(last.messages[-1]).tokens - over
            messages = [*last.whole[:-1], self._reader.shortened(last.whole[-1], room)]
            self._blocks[self._latest] = replace(last, messages=messages)
            self._offer_reader()

    def _fit_pinned(self) -> None:
        """Do without recalled notes if that is the only way, and fail before the cut moves if there is none."""
        room = self._most() - self._preamble.tokens
        if self._recalled and tokens_of(self._required()) > room:
            notes = next(b for b in self._blocks if b.pinned and b.messages[0].get_text() == self._recalled)
            self._gap -= self._blocks.index(notes) < self._gap
            self._blocks.remove(notes)
            self._recalled = ""
        if (needed := tokens_of(required := self._required())) > room:
            largest = max(required, key=lambda block: block.size.tokens)
            raise LimitExceeded(
                f"{_name(largest)} takes about {largest.size.tokens} tokens, but the window of "
                f"max_tokens={self._window.max_tokens} has room for {max(0, room - needed + largest.size.tokens)} "
                "beside the instruction, the tools and the rest of the turn. Shorten it, or raise max_tokens."
            )

    def _drop(self, dropped: Sequence[Block]) -> None:
        self._gap = self._blocks.index(dropped[-1]) + 1 - len(dropped)
        gone = set(dropped)
        self._blocks = [block for block in self._blocks if block not in gone]
        self._mark.blocks = 0
        for block in dropped:
            if block.index is not None:
                self._mark.cut = block.index + len(block.whole)
            else:
                self._dropped_rounds = [*(self._dropped_rounds or ()), block]

    async def _summarize(self, *, may_skip: bool = False) -> None:
        """Fold in all that is left out and not yet summarized. After a failure, a later call starts from there.

        With `may_skip`, a passage that the summarizer keeps refusing is passed over.
        """
        summarizer, mark = self._summarizer, self._mark
        if not summarizer:
            return
        fold = summarizer.fold_or_skip if may_skip else summarizer.fold
        # The earlier turns by themselves first, which makes a summary that the next turn can always use.
        for end in (min(self._start, mark.cut), mark.cut):
            for upto, transcript in summarizer.batches(self._unsummarized(end)):
                if (summary := await fold(mark.summary, transcript)) is None:
                    return
                mark.summary, mark.summarized = summary, upto
                self._bookmarks.save(mark)
            mark.summarized = max(mark.summarized, end)
        rounds = self._dropped_rounds or []
        inputs = [block.messages[0] for block in self._blocks if block.messages[0].author == USER]
        entries = [
            (at + 1, shared) for at, block in enumerate(rounds) if (shared := self._shared(block.messages))
        ]
        # The input says what the rounds were for.
        for upto, transcript in summarizer.batches([(0, inputs), *entries] if entries else []):
            if (summary := await summarizer.fold(self._summary, transcript)) is None:
                return
            self._summary_with_rounds, self._dropped_rounds = summary, rounds[upto:]

    def _unsummarized(self, end: int) -> Iterator[tuple[int, Sequence[Content]]]:
        for index, whole in history.seen(
            self._messages, self._mark.summarized, end, self._scope.actor.speaker
        ):
            yield index + len(whole), self._block(whole, index).messages

    @property
    def _summary(self) -> str:
        return self._summary_with_rounds or self._mark.summary

    def _write_note(self, room: int | None = None) -> None:
        cut, texts = self._mark.cut, []
        if self._summarizer and self._summary:
            summary = self._summary if room is None else start_of(self._summary, room - _NOTE_TOKENS)
            texts += [_SUMMARY + summary] if summary else []
        within_turn = cut > self._start or (
            0 < cut < self._start and not history.starts_turn(self._messages[cut])
        )
        if within_turn or self._dropped_rounds is not None:
            texts.append(_LEFT_OUT)
        notes = [Block([as_content(text)]) for text in texts]
        self._note = [note for note in notes if room is None or note.size.tokens <= room][:1]


def _name(block: Block) -> str:
    first = block.messages[0]
    if calls := first.get_function_calls():
        return f"The model's call of {', '.join(sorted({repr(call.name) for call in calls}))}"
    return "The model's reply" if first.role == "model" else "The input message"
