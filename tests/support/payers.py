"""The same job as an agent tool, a LangChain tool, a LangGraph graph and a cycle: quote, ask a person, pay.

Each builder takes a function that notes an effect, and one to await just before the payment.
"""

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.types import interrupt as langgraph_interrupt

from plait.agents import ChainAgent, CycleAgent, LlmAgent, ParallelAgent
from plait.graph import LangGraphAgent, interrupt
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import results
from tests.support.langchain import Chat, calling


def _model(*calls):
    """Makes these calls one by one, and then answers with the last result."""

    def reply(request):
        done = results(request)
        return calls[len(done)] if len(done) < len(calls) else str(*done[-1].values())

    return ScriptedModel(reply)


def _tools(note, before_paying, ask):
    def quote():
        """Quote a price."""
        note("quote")
        return "40"

    async def pay():
        """Pay the price."""
        verdict = ask({"question": "Pay?"})
        if before_paying:
            await before_paying()
        note("pay")
        return f"paid for {verdict['by']}"

    return [quote, pay]


def _payer(name, tools):
    return LlmAgent(name, model=_model(tool_call("quote"), tool_call("pay")), tools=tools)


def agent_tool(name, note, before_paying=None):
    graph = ChainAgent("payments", sub_agents=[_payer("payer", _tools(note, before_paying, interrupt))])
    return LlmAgent(name, model=_model(tool_call("payments", request="Pay.")), tools=[graph])


def langchain_tool(name, note, before_paying=None):
    return _payer(name, list(map(tool, _tools(note, before_paying, langgraph_interrupt))))


def langgraph(name, note, before_paying=None):
    def reply(messages):
        done = [message.text for message in messages if message.type == "tool"]
        return calling(("quote", "pay")[len(done)]) if len(done) < 2 else done[-1]

    graph = create_agent(Chat(reply=reply), _tools(note, before_paying, langgraph_interrupt))
    return LangGraphAgent(name, graph=graph)


def cycle(name, note, before_paying=None):
    payer = _payer("payer", _tools(note, before_paying, interrupt))
    return CycleAgent(name, sub_agents=[payer], max_iterations=1)


BUILDERS = [agent_tool, langchain_tool, langgraph, cycle]


def all_at_once(note):
    team = ParallelAgent("team", sub_agents=[build(build.__name__, note) for build in BUILDERS])
    return ChainAgent("flow", sub_agents=[team])
