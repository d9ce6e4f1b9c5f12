import asyncio

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from plait.errors import InvalidArgument, ModelError
from plait.models import LangChainModel
from tests.support.model_calls import WEATHER, ask, results
from tests.support.strict_providers import PROVIDERS


class Plain(BaseChatModel):
    """A model that neither streams nor takes tools."""

    reply: AIMessage
    seen: list
    num_predict: int | None = None

    @property
    def _llm_type(self):
        return "plain"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.seen.append((messages, self.num_predict))
        return ChatResult(generations=[ChatGeneration(message=self.reply)])


class WithTools(Plain):
    def bind_tools(self, tools, **kwargs):
        return self


async def test_model_that_does_not_stream_answers_and_is_left_unchanged():
    chat = Plain(reply=AIMessage("Hi", response_metadata={"done_reason": "length"}), seen=[])
    model = LangChainModel(chat)
    answer = await ask(model, max_output_tokens=5, temperature=0)
    assert (model.model_name, answer.text, answer.whole.finish_reason) == ("Plain", "Hi", "max_tokens")
    assert (chat.seen[0][1], chat.num_predict) == (5, None)
    with pytest.raises(ModelError, match="Plain can't call tools"):
        await ask(model, tools=[WEATHER])


async def test_signed_message_goes_back_as_it_came():
    reply = AIMessage(
        [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}],
        tool_calls=[{"id": "a", "name": "get_weather", "args": {"city": "Oslo"}}],
        additional_kwargs={"signatures": {"a": "c2ln"}},
        response_metadata={"model_provider": "anthropic"},
    )
    chat = WithTools(reply=reply, seen=[])
    answer = await ask(LangChainModel(chat), tools=[WEATHER])
    assert (answer.thoughts, answer.text, answer.calls) == ("Hm.", "", [("get_weather", {"city": "Oslo"})])
    made = answer.whole.content
    await ask(LangChainModel(chat), "Hello", made, results(made), tools=[WEATHER])
    _, sent, result = chat.seen[1][0]
    assert (result.tool_call_id, result.name) == ("a", "get_weather")
    for field in ("content", "tool_calls", "additional_kwargs", "content_blocks"):
        assert getattr(sent, field) == getattr(reply, field)


@pytest.mark.parametrize("metadata", [{"finish_reason": "SAFETY"}, {"stopReason": "guardrail_intervened"}])
async def test_each_providers_word_for_a_filtered_reply_is_an_error(metadata):
    with pytest.raises(ModelError, match="content filter"):
        await ask(LangChainModel(Plain(reply=AIMessage("Sorry", response_metadata=metadata), seen=[])))


def test_only_a_chat_model_can_be_wrapped():
    with pytest.raises(InvalidArgument, match="BaseChatModel, not str"):
        LangChainModel("gemini")


class Both(Plain):
    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=AIMessage("async"))])


class OnlyAsync(Both):
    def _generate(self, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize(("kind", "later"), [(Both, "sync"), (OnlyAsync, "async")])
def test_async_methods_are_used_in_the_loop_that_owns_their_connections(kind, later):
    chat = kind(reply=AIMessage("sync"), seen=[])
    assert [asyncio.run(ask(LangChainModel(chat))).text for _ in range(2)] == ["async", later]


async def test_setting_that_the_wrapped_model_refuses_is_left_out(server):
    from langchain_openai import ChatOpenAI

    server.default, server.check = "Hi", PROVIDERS["gpt-6-luna"]
    for name, refusals in (("gpt-6-luna", 0), ("house-model", 1)):
        chat = ChatOpenAI(model=name, api_key="key", base_url=server.url, use_responses_api=False)
        assert (await ask(LangChainModel(chat), temperature=0.2)).text == "Hi"
        assert len(server.refusals) == refusals
