"""What automatic recall puts in a prompt."""

import numpy as np
import pytest

from plait.agents import LlmAgent
from plait.memory import MemoryStore
from plait.memory.embedders import LocalEmbedder
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel

NOTES = [
    "Swims every morning, and says it feels great.",
    "Is allergic to peanuts.",
    "Has a meeting with the bank on Friday.",
    "Thanks her sister for the good advice.",
    "Lives at 14 Harbour Street in Leeds.",
]


class Compressed(LocalEmbedder):
    """The local model, with all cosines squeezed to above 0.85."""

    def embed_query(self, text):
        return np.append(super().embed_query(text), 3)


async def recalled(store, message):
    model = ScriptedModel(["ok"])
    runner = Runner("app", LlmAgent("a", model=model, memory=True), InMemorySessionService(), memory=store)
    await runner.run(message, user_id="ann")
    prompt = "".join(content.get_text() for content in model.requests[0].contents)
    return [note for note in NOTES if note in prompt]


@pytest.mark.parametrize("embedder", [None, "auto", Compressed()])
async def test_small_talk_recalls_nothing_and_a_question_recalls_its_note(embedder):
    async with MemoryStore(":memory:", embedder) as store:
        memory = store.for_agent("a", "ann")
        for note in NOTES:
            await memory.add(note)
        for message in ["Good morning!", "Thanks, that’s great", "How are you?", "Nice to meet you", "🎉"]:
            assert await recalled(store, message) == [], message
        assert await recalled(store, "Hello! When is the meeting?") == [NOTES[2]]
        assert NOTES[0] in await recalled(store, "What do I do in the morning?")
        assert await recalled(store, "Which foods are unsafe for me?") == ([NOTES[1]] if embedder else [])
        assert (NOTES[4] in await recalled(store, "What's my address?")) == bool(embedder)
        assert (await memory.search("Good morning!"))[0]["content"] in NOTES
