import asyncio
import json
import tracemalloc
from datetime import date

import pytest

from plait.code_executors import BaseCodeExecutor, CodeResult, ContainerCodeExecutor, UnsafeLocalCodeExecutor
from plait.errors import CodeExecutionError, GraphError, RunFailed
from plait.graph import GraphAgent, State, StateGraph
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from tests.support.mcp_servers import alive
from tests.support.waiting import until

LOCAL = UnsafeLocalCodeExecutor(timeout=30, work_dir="", clean_temp_files=True)
LOOPS = "sleep 3600 & echo $$ $! >pids.tmp; mv pids.tmp pids; echo stuck >&2; while :; do sleep 1; done"


class Order(State):
    due: date


def running(code, language="python", executor=LOCAL, **options):
    graph = StateGraph(Order).add_code_node("script", executor, code, language, **options)
    return Runner(
        "app", GraphAgent("shop", graph=graph.set_entry_point("script").compile()), InMemorySessionService()
    )


def send(runner, message="go"):
    return runner.run(message, user_id="ann", session_id="s")


def survivors(folder):
    return alive(map(int, (folder / "pids").read_text().split()))


@pytest.mark.parametrize(
    ("language", "code", "stdout", "stderr"),
    [
        ("python", "import sys; print(1 + 1); sys.stderr.write('note')", "2\n", "note"),
        ("python", "result = 1 + 1", "", ""),
        ("Bash", "echo $((1 + 1))", "2\n", ""),
        ("sh", "printf 2", "2", ""),
    ],
)
async def test_stdout_is_the_answer(language, code, stdout, stderr):
    result = await send(running(code, language))
    assert result.text == result.state["last_response"] == result.state["node_responses"]["script"] == stdout
    assert result.state["node_structured"]["script"] == {"stdout": stdout, "stderr": stderr, "exit_code": 0}


async def test_inputs_reach_the_script_as_data():
    text = '\'; "$(exit 1)" {user_input} \\ é\n'
    by_key = await send(running("cat", "sh", inputs=["user_input"]), text)
    assert json.loads(by_key.text) == {"user_input": text}
    code = "import json, sys; print(*json.load(sys.stdin), end='')"
    by_function = await send(
        running(code, inputs=lambda state: [date(2026, 1, 2), state["user_input"]]), text
    )
    assert by_function.text == f"2026-01-02 {text}"


@pytest.mark.parametrize(
    ("inputs", "message"), [(["due"], "'due' has no value"), (lambda state: object(), "convertible to JSON")]
)
async def test_unusable_inputs_fail_the_node(inputs, message):
    with pytest.raises(RunFailed, match=message):
        await send(running("cat", "sh", inputs=inputs))


async def test_script_that_raises_fails_with_its_stderr():
    with pytest.raises(RunFailed, match=r"exit code 1(?s:.*)ZeroDivisionError") as caught:
        await send(running("print('half done'); 1 / 0"))
    assert (caught.value.node, type(caught.value.cause)) == ("script", CodeExecutionError)


async def test_script_that_loops_for_ever_is_killed_with_its_group(tmp_path):
    with pytest.raises(RunFailed, match=r"timed out(?s:.*)stuck"):
        await send(running(LOOPS, "sh", UnsafeLocalCodeExecutor(timeout=1, work_dir=tmp_path)))
    assert survivors(tmp_path) == []


async def test_closing_the_runner_ends_its_script(tmp_path):
    async with running(LOOPS, "sh", UnsafeLocalCodeExecutor(work_dir=tmp_path)) as runner:
        run = asyncio.create_task(send(runner))
        await until((tmp_path / "pids").exists)
    assert survivors(tmp_path) == []
    assert (await run).status == "cancelled"


async def test_a_gigabyte_of_output_is_capped():
    runner = running("for _ in range(1000): print('x' * 999_999)")
    tracemalloc.start()
    try:
        result = await send(runner)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "[999,000,000 bytes of output left out]" in result.text
    assert len(result.text) < 1_000_100
    assert peak < 50_000_000


async def test_missing_command_is_named():
    with pytest.raises(RunFailed, match=r"exit code 127(?s:.*)no-such-program"):
        await send(running("no-such-program", "sh"))


async def test_missing_container_engine_is_named(tmp_path):
    executor = ContainerCodeExecutor(base_url=f"unix://{tmp_path}/none.sock")
    with pytest.raises(RunFailed, match=r"No container engine answers at unix://.*none\.sock"):
        await send(running("print(1)", executor=executor))


async def test_own_executor_gets_the_script_and_its_input():
    class Echo(BaseCodeExecutor):
        async def execute(self, code, language, stdin=""):
            return CodeResult(f"{language} {code} {stdin}", "", 0)

    assert (await send(running("true", "SH", Echo(), inputs=lambda _: 7))).text == "sh true 7\n"


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"language": "ruby"}, "'ruby' is unknown. Choose from: python, bash, sh"),
        ({"executor": None}, "code_executor"),
        ({"code": " "}, "code must be"),
        ({"inputs": "due"}, "inputs is a list"),
    ],
)
def test_wrong_arguments_are_refused_when_the_node_is_added(wrong, message):
    with pytest.raises(GraphError, match=f"Node 'script'.*{message}"):
        running(**{"code": "print(1)", **wrong})
