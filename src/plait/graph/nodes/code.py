"""A node that runs a script."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from plait.code_executors import BaseCodeExecutor
from plait.code_executors.base import check_language
from plait.context.callables import resolve
from plait.errors import CodeExecutionError, InvalidArgument, suggest
from plait.graph.nodes.base import Node, NodeCall, answered
from plait.runtime.step import Step

_OUTPUT_SHOWN = 4000


class CodeNode(Node):
    node_type = "code"

    def __init__(
        self,
        code_executor: BaseCodeExecutor,
        code: str,
        language: str,
        inputs: Sequence[str] | Callable[[Any], Any] | None,
    ) -> None:
        if not isinstance(code_executor, BaseCodeExecutor):
            raise InvalidArgument(
                f"code_executor must be one such as UnsafeLocalCodeExecutor(), not {code_executor!r:.60}."
            )
        if not isinstance(code, str) or not code.strip():
            raise InvalidArgument(f"code must be the text of a script, not {code!r:.60}.")
        keys = isinstance(inputs, Sequence) and all(isinstance(key, str) for key in inputs)
        if isinstance(inputs, str) or not (inputs is None or keys or callable(inputs)):
            raise InvalidArgument(
                f"inputs is a list of state keys or a function of the state, not {inputs!r:.60}."
            )
        self.executor, self.code, self.inputs = code_executor, code, inputs
        self.language = check_language(language)

    async def run(self, call: NodeCall) -> Any:
        details = await _Script(self, call).run()
        return answered(call.name, details["stdout"], structured=details)

    async def stdin(self, call: NodeCall) -> str:
        if self.inputs is None:
            return ""
        if callable(self.inputs):
            data = await resolve(self.inputs(call.state))
        else:
            state = call.scope.state.current()
            for key in self.inputs:
                if key not in state:
                    raise InvalidArgument(
                        f"The input {key!r} has no value in the state. {suggest(key, state)}"
                    )
            data = {key: state[key] for key in self.inputs}
        try:
            return json.dumps(to_jsonable_python(data, bytes_mode="base64"), ensure_ascii=False) + "\n"
        except (PydanticSerializationError, ValueError) as error:
            raise InvalidArgument(f"The script's inputs must be convertible to JSON: {error}") from None


class _Script(Step[dict[str, Any]]):
    kind = "script"
    has_effects = True
    what = "The script's output"

    def __init__(self, node: CodeNode, call: NodeCall) -> None:
        super().__init__(call.scope, "result")
        self._node, self._call = node, call

    async def perform(self) -> dict[str, Any]:
        result = await self.call(await self._node.stdin(self._call))
        if result.timed_out or result.exit_code:
            ending = (
                "timed out, and was killed"
                if result.timed_out
                else f"failed with exit code {result.exit_code}"
            )
            stream, output = ("stderr", result.stderr) if result.stderr.strip() else ("stdout", result.stdout)
            shown = f" Its {stream} ends with:\n{output.strip()[-_OUTPUT_SHOWN:]}" if output.strip() else ""
            raise CodeExecutionError(f"The script {ending}.{shown}")
        return {"stdout": result.stdout, "stderr": result.stderr, "exit_code": result.exit_code}

    def input(self, *args: Any) -> Any:
        return {"language": self._node.language, "code": self._node.code, "stdin": args[0]}

    async def act(self, *args: Any) -> Any:
        return await self._node.executor.execute(self._node.code, self._node.language, *args)
