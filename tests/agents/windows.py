"""Models and conversations for the tests of the context window."""

import itertools
import re

from plait.agents.tokens import request_tokens
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import assert_valid, results, texts

FILLER = "We talked about the weather and about the delivery of the parcel. " * 2
SUMMARY = "SUMMARY OF"


def facts_in(request):
    return sorted(set(re.findall(r"fact-\w+", repr(request.contents))))


def summarize(request):
    return " ".join([SUMMARY, *facts_in(request)])


def summarizer():
    """Keeps every word like "fact-3", and nothing else."""
    return ScriptedModel(summarize, model_name="summarizer")


def chatty():
    return ScriptedModel(lambda request: f"Noted. {FILLER}")


def calling(name, **args):
    """Calls a tool once in each turn, then answers."""
    return ScriptedModel(
        lambda request: "Done." if request.contents[-1].get_function_responses() else tool_call(name, **args)
    )


def numbered(count, start=0):
    return [f"fact-{number}" for number in range(start, start + count)]


async def talk(app, turns, start=0):
    for fact in numbered(turns, start):
        await app.send(f"{fact} {FILLER}")


def assert_within(max_tokens, *models):
    for model in models:
        assert model.requests
        for request in model.requests:
            assert_valid(request)
            assert request.contents[0].role == "user"
            assert request_tokens(request) <= max_tokens


def share_extending(requests):
    def shown(request):
        return [(message.role, message.parts) for message in request.contents]

    pairs = list(itertools.pairwise(requests))
    return sum(a.tools == b.tools and shown(b)[: len(a.contents)] == shown(a) for a, b in pairs) / len(pairs)


def comparable(request):
    """A request without its random call ids."""
    return texts(request), results(request)
