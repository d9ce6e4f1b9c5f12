"""One node in one step: its attempts, callbacks and error handler, its record, and where it leads."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt, NodeError
from langgraph.types import Command, TimeoutPolicy

from plait import telemetry
from plait.context.callables import resolve
from plait.context.invocation import context_for
from plait.errors import Blocked, GraphError, LimitExceeded, describe, rebuilt
from plait.events import ExecutionPhase, node_event
from plait.graph import node_result, policies
from plait.graph.callbacks import NodeCallbackContext, combined
from plait.graph.engine.pregel import Diverted
from plait.graph.graph_run import GraphRun
from plait.graph.node_result import NodeResult
from plait.graph.nodes.agent import AgentNode
from plait.graph.nodes.base import NodeCall
from plait.graph.plan import NodeSpec
from plait.graph.results import checked_result
from plait.graph.routing import UnknownRoute, targets
from plait.graph.schema import as_update
from plait.runtime.context import Actor, Attempt, Paused, Scope
from plait.runtime.failures import NodeFailed, cause_of, contained, error_record, is_failure, private_to
from plait.runtime.state import LocalState
from plait.sessions.head import state_only
from plait.sessions.keys import STATE_KEY_USER_INPUT
from plait.sessions.snapshot import detached

_GAVE_UP = "gave up"
_UNTRACED = nullcontext()


class NodeExecution:
    """`place` and `timeout` are those of the `Send` that led to the node, if one did."""

    def __init__(
        self, graph: GraphRun, spec: NodeSpec, state: Any, place: int | None, timeout: TimeoutPolicy | None
    ) -> None:
        self.graph, self.spec, self.place, self.timeout = graph, spec, place, timeout
        self.state = graph.extras | state if graph.extras and place is None else state
        self.segment = graph.segment(spec.name, place)
        self.step, self.step_path = graph.checkpoints.step, graph.checkpoints.step_path
        self.path = f"{self.step_path}/{self.segment}"
        self.journal, self.codec = graph.run.journal, graph.checkpoints.values.codec
        self.attempts, self.started = 0, time.perf_counter()
        self.scope = self._new_scope()

    async def run(self) -> Command[Any]:
        """What LangGraph is to do for the node. Work that the journal has is not done again."""
        graph = self.graph
        if self.step > graph.last_step:
            raise self._past_last_step()
        if refusal := graph.run.log.refusal_of(self.path):
            raise refusal
        if graph.slots:
            await graph.slots.acquire()
            self.started = time.perf_counter()
        graph.running.add(task := asyncio.current_task())
        try:
            with contained:
                tree = self.journal.at(self.step_path).get(node_result.PREFIX + self.segment)
                if tree is None and graph.run.still_waits(self.path):
                    raise Paused
                tree = tree or await self._work()
                # Later nodes get what was stored, which is what they would get after a restart.
                done = NodeResult.decode(tree, self.codec)
                if done.stage == "router" and done.node in graph.has_routers:
                    await self._route(done, tree)
        except Paused:
            graph.note_pause()
            raise
        except Exception as error:
            if not is_failure(error):
                raise
            raise await self._failure(error) from None
        finally:
            graph.running.discard(task)
            # After a failure, the nodes that wait are about to be cancelled, and must not begin.
            if graph.slots and not graph.is_failing():
                graph.slots.release()
        if graph.running:
            # The step's checkpoint waits for the parallel nodes, and this one's record must not.
            graph.run.writer.commit_in_background()
        return self._command(done)

    def _past_last_step(self) -> LimitExceeded:
        """Parallel nodes share one error, since that of any one may be reported."""
        graph = self.graph
        error = graph.step_limit_error = graph.step_limit_error or LimitExceeded(
            f"The run reached max_steps={graph.run.settings.limits.max_steps} before node "
            f"{self.spec.name!r}. End the loop, or raise the Runner's limit."
        )
        graph.run.log.node_failed(self.path, error_record(error), handled=False)
        return error

    async def _failure(self, error: Exception) -> NodeFailed:
        graph, log = self.graph, self.graph.run.log
        if log.is_replay:
            graph.running.discard(asyncio.current_task())
            try:
                await log.node_failing(self.path, graph.running)
            except Paused:
                graph.note_pause()
                raise
        inner = error.nodes if isinstance(error, NodeFailed) else []
        failure = NodeFailed([*inner, self.spec.name], cause_of(error))
        reported = graph.note_failure(failure)
        log.node_failed(self.path, error_record(error), handled=False, reported=reported)
        return failure

    async def _work(self) -> dict[str, Any]:
        spec, run = self.spec, self.graph.run
        if spec.error_handler and (stored := self.scope.load(_GAVE_UP)):
            self.attempts, kind, text = stored
            return await self._handle(rebuilt(kind, text))
        while True:
            self.attempts += 1
            if run.writer.lease_in_doubt:
                await run.writer.commit()
            run.log.node_starting(self.path)
            self._report(ExecutionPhase.START)
            try:
                with self._span() if run.is_traced else _UNTRACED:
                    return await self._attempt()
            except Paused:
                if (timed_out := run.log.timeout_of(self.path)) is None:
                    raise
                error = timed_out
            except Exception as raised:
                if not is_failure(raised):
                    raise
                error = raised
            self.scope.attempt.fail()
            if isinstance(cause := cause_of(error), Blocked):
                run.halt(self.path, cause)
            if not run.halted_within(self.path):
                self._discard_provisional()
            run.withdraw_interrupts(self.path)
            self._report(ExecutionPhase.ERROR, error=error)
            if run.halted_within() or run.is_stopping:
                raise error
            delay = policies.retry_delay(spec.retry, cause, self.attempts)
            if delay is not None or spec.error_handler:
                run.log.node_failed(self.path, error_record(error), handled=delay is None)
            if delay is None:
                return await self._handle(error)
            await asyncio.sleep(0 if run.log.is_replay else delay)
            self.scope, self.started = self._new_scope(), time.perf_counter()

    def _span(self) -> AbstractContextManager[object]:
        spec = self.spec
        about = {"plait.node.id": spec.name, "plait.node.type": spec.node.node_type, "plait.step": self.step}
        return telemetry.span(f"node {spec.name}", about)

    async def _attempt(self) -> dict[str, Any]:
        call = await self._call(self.spec.node.wants_callback_ctx)
        callbacks, told = call.callbacks, False
        try:
            result = await self._run_user_code(call, self._perform, call)
            told = True
            for callback in callbacks.after_node:
                replaced = await self._run_user_code(
                    call, callback, call.callback_ctx, call.state, result, None
                )
                result = result if replaced is None else replaced
            return self._store(call, result, handled=False)
        except Exception as error:
            if is_failure(error):
                with contained:
                    for callback in callbacks.on_error:
                        await resolve(callback(call.callback_ctx, call.state, cause_of(error)))
                    for callback in () if told else callbacks.after_node:
                        await resolve(callback(call.callback_ctx, call.state, None, cause_of(error)))
            raise

    async def _perform(self, call: NodeCall) -> Any:
        for callback in call.callbacks.before_node:
            if (result := await resolve(callback(call.callback_ctx, call.state))) is not None:
                return result
        timeout, log = self.timeout or self.spec.timeout, self.graph.run.log
        # A replay may stop at a breakpoint, so it limits only a node that did run out of time.
        if timeout and (not log.is_replay or log.timeout_of(self.path)):
            async with policies.time_limit(timeout, call.scope):
                result = await self.spec.node.run(call)
        else:
            result = await self.spec.node.run(call)
        return {} if result is None else result

    async def _run_user_code(self, call: NodeCall, work: Callable[..., Any], *args: Any) -> Any:
        """If the code raised an interrupt or spent the budget, that holds even if it caught the exception."""
        attempt = call.scope.attempt
        try:
            with contained, call.scope.active():
                result = await resolve(work(*args))
        except asyncio.CancelledError:
            attempt.keep_unfinished_text()
            raise
        except BaseException as error:
            if attempt.is_paused and not self.graph.run.halted_within(self.path):
                raise Paused from None
            if isinstance(error, GraphInterrupt):
                raise GraphError(
                    "It called LangGraph's interrupt. Import `interrupt` from plait.graph."
                ) from None
            attempt.keep_unfinished_text()
            raise
        if halt := self.graph.run.halted_within(self.path):
            raise halt
        if attempt.is_paused:
            raise Paused
        return result

    async def _handle(self, error: Exception) -> dict[str, Any]:
        handler = self.spec.error_handler
        if handler is None:
            raise error
        self.scope = self._new_scope().child("!")
        call, cause = await self._call(handler.wants("callback_ctx")), cause_of(error)
        try:
            result = await self._run_user_code(
                call, partial(handler, error=NodeError(self.spec.name, cause)), call
            )
            return self._store(call, {} if result is None else result, handled=True)
        except Paused:
            # The answer is about this failure, so the node must not be tried again first.
            stored = self.codec.encode((self.attempts, type(cause).__name__, str(cause)), "The error")
            self.journal.put(self.path, _GAVE_UP, stored)
            raise
        except Exception:
            self.journal.remove(self.path, _GAVE_UP)
            raise

    def _store(self, call: NodeCall, result: Any, *, handled: bool) -> dict[str, Any]:
        """Check a result, and put it in the journal with the event that reports it."""
        graph = self.graph
        done = checked_result(graph, call, self.place, result, self.path if handled else None)
        graph.run.log.node_finishing(self.path, handled=handled)
        tree = done.encode(self.codec, combined=self.spec.node.node_type != "function")
        self.journal.put(self.step_path, node_result.PREFIX + self.segment, tree)
        graph.run.note_progress()
        if self.place is not None and done.answer:
            graph.note_sent_answer(done)
        # A nested graph's state is not the session's.
        delta = {} if graph.parent else {key: self.codec.decode(item) for _, key, item in tree["writes"][1:]}
        self._report(ExecutionPhase.COMPLETE, delta)
        return tree

    async def _route(self, done: NodeResult, tree: dict[str, Any]) -> None:
        graph, key = self.graph, node_result.PREFIX + self.segment
        state = graph.state
        changes = graph.schema.apply(state, graph.channel_writes(done))
        try:
            chosen = await graph.route(done.node, state | state_only(changes))
        except UnknownRoute:
            # The node's work stands, unless the wrong name may have been a model's.
            if self.scope.attempt.provisional:
                self._discard_provisional()
                self.journal.remove(self.step_path, key)
            raise
        goto = node_result.encode_targets(done.goto + chosen, self.codec)
        self.journal.put(self.step_path, key, tree | {"goto": goto, "stage": "routed", "routed": len(chosen)})
        done.goto, done.routed = self.codec.decode(goto), len(chosen)

    def _command(self, done: NodeResult) -> Command[Any]:
        graph, checkpoints = self.graph, self.graph.checkpoints
        if done.stage == "parent":
            return Command(graph=Command.PARENT, update=as_update(done.writes), goto=done.goto)
        checkpoints.note_finished(done.node)
        if done.goto or done.routed is not None:
            checkpoints.note_targets(done.order, done.goto, done.routed)
        if graph.schema.open:
            for key, value in done.writes:
                if key not in graph.schema.hints:
                    checkpoints.carry(key, value)
        # Checked again: the graph may have changed since this was stored.
        goto = done.goto and targets(done.node, done.goto, graph.plan.nodes)
        kind = Diverted if done.stage == "diverted" and self.spec.error_handler else Command
        return kind(update=graph.channel_writes(done), goto=goto)

    def _discard_provisional(self) -> None:
        for path, key in self.scope.attempt.provisional:
            self.journal.remove(path, key)

    async def _call(self, wants_context: bool) -> NodeCall:
        spec, scope = self.spec, self.scope
        graph_callbacks = self.graph.plan.callbacks
        state = scope.state.snapshot(self.state) if isinstance(self.state, dict) else detached(self.state)
        call = NodeCall(spec.name, state, scope, combined(graph_callbacks, spec.callbacks))
        if wants_context or graph_callbacks or spec.callbacks:
            context = await context_for(scope)
            call.callback_ctx = NodeCallbackContext(
                node_id=spec.name,
                node_name=spec.config.name or spec.name,
                node_type=spec.node.node_type,
                step_number=self.step,
                execution_start_time=datetime.now(),
                invocation_id=context.invocation_id,
                session_id=context.session_id,
                invocation_context=context,
            )
        return call

    def _new_scope(self) -> Scope:
        graph, spec = self.graph, self.spec
        # What a `Send` brings need not be a dict. Anything else counts as the node's input.
        state = self.state if isinstance(self.state, dict) else {STATE_KEY_USER_INPUT: self.state}
        attempt = Attempt(spec.name, spec.node.node_type, graph.is_failing)
        values, local = graph.checkpoints.values, LocalState(graph.schema, state)
        return Scope(graph.run, attempt, values, self.path, self._actor(), local, graph.parent)

    def _actor(self) -> Actor:
        spec, node, agent_id = self.spec, self.spec.node, self.graph.agent_id
        branch, speakers, memories, shares_history = None, "", "", True
        if parent := self.graph.parent:
            outer = parent.actor
            branch, speakers = outer.branch, f"{outer.speaker}/"
            memories, shares_history = outer.memory_prefix, outer.shares_history
        name = node.agent.name if isinstance(node, AgentNode) else spec.name
        if spec.agent_id:
            agent_id = spec.agent_id
            if isinstance(node, AgentNode) and agent_id != name:
                # Another node may run the same agent under another id. What goes by name within must differ too.
                memories, speakers = f"{agent_id}.", f"{speakers}{agent_id}/"
        elif node.node_type in ("agent", "llm"):
            # A renamed LLM node keeps the memory that it has gathered. An agent's goes by the agent's name.
            agent_id = memories + (spec.formerly[0] if spec.formerly and node.node_type == "llm" else name)
        call = parent.actor.call if parent else None
        agent_id = call.own_id(agent_id) if call else agent_id
        return Actor(spec.name, agent_id, branch, speakers, memories, shares_history, call=call)

    def _report(
        self, phase: ExecutionPhase, delta: dict[str, Any] | None = None, error: Exception | None = None
    ) -> None:
        spec, starts = self.spec, phase is ExecutionPhase.START
        facts = {
            "phase": phase,
            "node_id": spec.name,
            "path": self.path,
            "node_type": spec.node.node_type,
            "step_number": self.step,
            "attempt": self.attempts,
        }
        if not starts:
            facts |= {"duration": time.perf_counter() - self.started, "error": error and describe(error)}
        if spec.config.description is not None:
            facts["node_description"] = spec.config.description
        event = node_event(facts, delta or {}, self.graph.run.head.invocation_id, spec.name)
        if error:
            event.private_to = private_to(error)
        self.scope.emit(event, f"attempt {self.attempts}" if starts else None)
