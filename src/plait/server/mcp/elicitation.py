"""Asking the client's user to answer a run's interrupts, in forms that the client's model has no part in.

Before revision 2026-07-28, the server sends a form as a request of its own. From then on, it returns the form
as the call's result, and the client repeats the call with the filled form and the `request_state`.
"""

import re
from collections.abc import Mapping
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from plait.errors import InvalidArgument, ResumeError
from plait.events import Interrupt
from plait.runners import RunResult
from plait.server.mcp.calls import Call
from plait.server.mcp.forms import answer_in, form_of

# The SDKs' clients fail a call that is repeated more than ten times.
MAX_FORMS = 9
# How many forms the call has shown, and its session.
_STATE = re.compile(r"([0-9]) (.+)", re.DOTALL)


class Elicitation:
    def __init__(self, call: Call, ctx: ServerRequestContext[Any]) -> None:
        self._call, self._session = call, ctx.session
        self._returns_forms = ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
        capabilities = ctx.session.client_capabilities
        modes = capabilities.elicitation if capabilities else None
        # A client that names no mode has forms.
        has_forms = modes is not None and (modes.form is not None or modes.url is None)
        is_reachable = self._returns_forms or ctx.session.can_send_request
        self._is_on = has_forms and is_reachable and not call.api.options.agents_may_answer

    async def ask(self, run: RunResult, shown: int = 0) -> RunResult | types.InputRequiredResult:
        """Ask for the next answer that a run needs, if it is the user's to give. `shown` counts the forms so far."""
        interrupt = next(filter(self._is_for_user, run.interrupts), None)
        if not (self._is_on and run.status == "paused" and interrupt and shown < MAX_FORMS):
            return run
        form = form_of(interrupt)
        if self._returns_forms:
            return types.InputRequiredResult(
                input_requests={interrupt.id: types.ElicitRequest(params=form)},
                request_state=f"{shown + 1} {run.session_id}",
            )
        try:
            async with self._call.progress.beginning_with("Waiting for your answer"):
                response = await self._session.elicit_form(form.message, form.requested_schema)
        except MCPError:
            # The client could not show the form. The result still has the interrupt.
            return run
        return await self._take(run.session_id, {interrupt.id: response}, shown + 1)

    async def resume(
        self, state: str, responses: Mapping[str, object]
    ) -> RunResult | types.InputRequiredResult:
        """Go on with a call that the client repeats with its user's responses."""
        if not (match := _STATE.fullmatch(state)):
            raise MCPError(types.INVALID_PARAMS, f"{state!r:.60} is not a requestState of this server.")
        return await self._take(match[2], responses, int(match[1]))

    async def _take(
        self, session_id: str, responses: Mapping[str, object], shown: int
    ) -> RunResult | types.InputRequiredResult:
        call = self._call
        filled = {
            id: response.content or {}
            for id, response in responses.items()
            if isinstance(response, types.ElicitResult) and response.action == "accept"
        }
        if not filled:
            return await call.result(session_id)
        # A form may come back twice, or after somebody else has answered.
        interrupts = (await call.api.session(call.user_id, session_id)).interrupts
        try:
            answers = {each.id: answer_in(filled[each.id], each) for each in interrupts if each.id in filled}
            run = await (call.answer(answers, session_id) if answers else call.result(session_id))
        except (InvalidArgument, ResumeError) as error:
            raise InvalidArgument(
                f"The user's answer was not taken. {error} Get the result of session {session_id!r} to ask again."
            ) from error
        return await self.ask(run, shown)

    def _is_for_user(self, interrupt: Interrupt) -> bool:
        person = self._call.person
        return not interrupt.approvers or bool(person and person.may_answer(interrupt, self._call.user_id))
