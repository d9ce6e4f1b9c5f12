"""Embedders that refuse large batches and long texts."""

import pytest

from plait.errors import ModelError
from plait.memory import MemoryStore
from tests.memory.search.support import found


class Refusal(Exception):
    def __init__(self, status_code, message):
        super().__init__(message)
        self.status_code = status_code


class Limited:
    def __init__(self, error, accepts):
        self.error, self.accepts = error, accepts
        self.embedded, self.refused = [], 0

    def embed_documents(self, texts):
        if not self.accepts(texts):
            self.refused += 1
            raise self.error
        self.embedded += texts
        return [[1, "cat" in text or "feline" in text] for text in texts]

    def embed_query(self, text):
        return self.embed_documents([text])[0]


async def index(store, folder, texts):
    folder.mkdir()
    (folder / "notes.md").write_text(
        "".join(f"# Part {n}\n{text}\n" for n, text in enumerate(texts)), "utf-8"
    )
    await store.index(folder)


REFUSALS = [
    Refusal(400, "参数错误"),
    Refusal(413, "Payload Too Large"),
    Refusal(422, "batch size 64 > maximum allowed batch size 32"),
    Refusal(500, "input is too large to process. increase the physical batch size"),
    ValueError("the input length exceeds the context length"),
]


@pytest.mark.parametrize("error", REFUSALS)
@pytest.mark.parametrize("most", [1, 10])
async def test_batches_shrink_to_what_is_accepted_and_stay_so(error, most, tmp_path):
    embedder = Limited(error, lambda texts: len(texts) <= most)
    texts = [f"dog {n} " + "barks " * 30 + "loudly" for n in range(30)]
    async with MemoryStore(":memory:", embedder) as store:
        await index(store, tmp_path / "first", [*texts[:20], "cat", *texts[20:]])
        refused = embedder.refused
        await index(store, tmp_path / "second", [f"Another {text}" for text in texts])
        assert (await found(store, "feline"))[0].endswith("cat")
    assert embedder.refused == refused
    assert sum(text.endswith("loudly") for text in embedder.embedded) == 60


@pytest.mark.parametrize("error", REFUSALS)
async def test_only_the_text_that_is_too_long_is_shortened(error, tmp_path):
    embedder = Limited(error, lambda texts: max(map(len, texts)) <= 300)
    long, fits = "cat " + "長い" * 400 + " harp", "dog " * 60 + "end"
    async with MemoryStore(":memory:", embedder) as store:
        await index(store, tmp_path / "notes", [long, fits])
        assert (await found(store, "harp"))[0].endswith(long)
        assert (await found(store, "feline " + "hm " * 500))[0].endswith(long)
    assert any(text.endswith(fits) for text in embedder.embedded)


@pytest.mark.parametrize(
    ("error", "calls"),
    [
        (Refusal(401, "Bad key"), 1),
        (Refusal(429, "Request too large for your tokens per minute"), 1),
        (Refusal(500, "Oops"), 1),
        (RuntimeError("Too many requests"), 1),
        (Refusal(400, "Not allowed"), 5),
    ],
)
async def test_a_refusal_that_size_does_not_explain_is_raised(error, calls):
    embedder = Limited(error, lambda texts: "cat" not in texts[0])
    async with MemoryStore(":memory:", embedder) as store:
        with pytest.raises(ModelError, match=str(error)):
            await store.add("cat " * 100)
        assert (embedder.refused, (await store.list())["items"]) == (calls, [])
