import asyncio
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.errors import InvalidArgument, ModelError
from plait.memory import MemoryStore, OpenAIEmbedder, embedders
from plait.memory.search import cache, ranking
from tests.memory.search.support import found
from tests.support.servers import free_port

FOUND = {
    "ABC-123": "Order ABC-123 is late",
    "don't": "I don’t eat fish",
    "a:b": "The ratio a:b holds",
    "NOT": "This is NOT ready",
    "退款": "客户昨天申请了退款手续",
    "환불": "고객이 환불을 요청했습니다",
    "タワー": "東京タワーに行きました",
    "猫": "我的猫很可爱",
    "refunded": "All refunds take a week",
    "cafe": "Meet at the Café",
    "STRASSE": "Die Straße ist lang",
    "москва": "Город Москва",
    "किताब": "यह किताब अच्छी है",
    "ข้าว": "ฉันชอบกินข้าวผัด",
    "ｆｕｌｌ": "The full width",
    "mary": "That is Mary's hat",
    "passed": "The log says \x1b[32mpassed\x1b[0m",
    "🎉": "We shipped 🎉",
}
DECOYS = [
    "Order ABC-124 has 123 parts",
    "ABC 123",
    "客户昨天申请了退货",
    "고객이 교환을 요청했습니다",
    "यह कुतुब है",
]


class Axes:
    """An embedder that gives each of its words an axis."""

    def __init__(self, *words):
        self.words = words

    def embed_query(self, text):
        return [float(word in text) for word in self.words]

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]


@pytest.mark.parametrize("embedder", [None, "auto"])
async def test_words_are_found_literally_in_any_script(store):
    for text in [*FOUND.values(), *DECOYS]:
        await store.add(text)
    assert {query: (await found(store, query))[0] for query in FOUND} == FOUND


async def test_no_query_is_an_operator_or_an_error(keywords):
    await keywords.add("plain text")
    for query in [
        "",
        " ",
        "'",
        '"',
        "\\",
        "*",
        "pla*",
        "a:b",
        "NOT",
        "x AND",
        "NEAR(a b)",
        "!a & (",
        "%",
        "\0",
    ]:
        assert await keywords.search(query) == []
    assert await found(keywords, '"plain NOT text\ud800') == ["plain text"]


def test_any_entry_is_found_by_its_own_text(location):
    store = MemoryStore(location, None)

    @given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=30))
    def check(text):
        async def round_trip():
            id = (await store.add(f"word {text}"))["id"]
            assert {hit["id"] for hit in await store.search(text)} <= {id}
            assert [hit["id"] for hit in await store.search(f"word {text}")] == [id]
            await store.delete(id)

        asyncio.run(round_trip())

    check()
    asyncio.run(store.close())


@pytest.mark.parametrize("embedder", ["auto"])
async def test_local_model_finds_by_meaning(store):
    for text in ["The parcel is blue", "She is allergic to peanuts", "His laptop won't start"]:
        await store.add(text)
    hits = await store.search("broken computer", top_k=2)
    assert hits[0]["content"] == "His laptop won't start"
    assert [hit["rank"] for hit in hits] == [1, 2]
    assert 1 >= hits[0]["score"] > hits[1]["score"] >= 0


async def test_tags_filter_before_the_best_are_chosen(store):
    for n in range(12):
        await store.add(f"kettle {n}", tags=["other"])
    await store.add("a toaster", tags=["sale"])
    await store.add("a whisk", title="Kettle accessory", tags=["new"])
    assert await found(store, "kettle", top_k=2, tag_filter=["sale", "new"]) == ["a whisk", "a toaster"]
    assert await found(store, "kettle", tag_filter="sal") == []


async def test_hidden_entries_do_not_sway_scores_or_crowd_out_a_small_agent(store):
    small = store.for_agent("small", "ann")
    for text in ["kettle broke", "kettle and toaster", "toaster is fine", "nothing"]:
        await small.add(text)
    before = await small.search("kettle toaster")
    for large in (store.for_agent("large", "ann"), store.for_agent("small", "bob")):
        items = large.as_langgraph_store()
        await asyncio.gather(
            *(
                items.aput(
                    ("shared",) if large.user_id == "bob" else ("agent-runtime:large",),
                    str(n),
                    {"text": "kettle toaster"},
                )
                for n in range(100)
            )
        )
    assert len(before) == 4
    assert await small.search("kettle toaster") == before


@pytest.mark.parametrize("embedder", [Axes("pet", "car", "job", "sea")])
@pytest.mark.parametrize("related", [True, False])
async def test_neighbours_in_a_session_are_lifted_only_where_they_are_related(store, related):
    topics = ["pet", "car", "job", "sea"]
    for session in range(4):
        await store.start_session()
        for turn in range(8):
            await store.add(f"{topics[session if related else turn % 4]} s{session}t{turn}")
    hits = await store.search("s1t3", top_k=5)
    neighbours = {"s1t1", "s1t2", "s1t4", "s1t5"}
    assert hits[0]["content"].endswith("s1t3")
    assert {hit["content"][4:] for hit in hits[1:]} & neighbours == (neighbours if related else set())


async def test_another_embedder_of_the_same_size_gets_vectors_of_its_own(location):
    class Meaning(Axes):
        """Knows that a feline is a cat."""

        def embed_query(self, text):
            return super().embed_query(text.replace("feline", "cat"))

    stores = [
        MemoryStore(location, embedder)
        for embedder in (
            Meaning("cat", "dog", "blue"),
            Meaning("blue", "cat", "dog"),
            Meaning("dog", "cat"),
            None,
        )
    ]
    for number, store in enumerate(stores):
        await store.add(f"dog {number}")
    id = (await stores[0].add("cat"))["id"]
    await stores[3].add("blue")
    for store in stores[:3]:
        assert await found(store, "feline", top_k=1) == ["cat"]
    await stores[3].update(id, "dog again")
    await stores[3].add("big cat")
    await stores[3].add("blue again")
    for store in stores[:3]:
        assert await found(store, "feline", top_k=1) == ["big cat"]
    await asyncio.gather(*(store.close() for store in stores))


async def test_vectors_are_made_once(store, embedder):
    await store.add("one")
    await store.close()
    await store.search("x")
    assert embedder.seen.count("one") == 1


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
async def test_long_lived_store_ranks_as_a_new_one_does(store, location, embedder, monkeypatch, cache_bytes):
    monkeypatch.setattr(cache, "CACHE_BYTES", cache_bytes)
    chance, ids = random.Random(0), []
    async with MemoryStore(location, embedder) as writer:
        for step in range(100):
            text = " ".join(chance.choices("red green blue black white".split(), k=4))  # noqa: SIM905
            if step % 10 == 0:
                await writer.start_session()
            if ids and chance.random() < 0.3:
                id = ids.pop(chance.randrange(len(ids)))
                await (writer.update(id, text) if step % 2 else writer.delete(id))
            else:
                ids.append((await writer.add(f"{text} {step}", namespace=chance.choice("ab")))["id"])
            await store.search(text, namespace=chance.choice(["a", "b", None]))
        ours, new = [await each.unbound().search("red blue", top_k=100) for each in (store, writer)]
    assert {hit["id"]: hit["score"] for hit in ours} == pytest.approx(
        {hit["id"]: hit["score"] for hit in new}, abs=1e-5
    )


async def test_both_backends_give_the_same_scores(fresh_postgres):
    async def scores(location):
        chance, words = random.Random(0), ["red", "green", "blue", "black"]
        async with MemoryStore(location, Axes(*words)) as store:
            for step in range(40):
                if step % 8 == 0:
                    await store.start_session()
                    weights = [chance.random() ** 3 for _ in words]
                await store.add(" ".join([*chance.choices(words, weights, k=step % 5 + 1), f"n{step}"]))
            return {hit["content"]: hit["score"] for hit in await store.search("red blue n7", top_k=40)}

    assert await scores(fresh_postgres()) == pytest.approx(await scores(":memory:"), abs=1e-5)


async def test_embedding_leaves_the_event_loop_and_the_database_free(location):
    started, release = threading.Event(), threading.Event()

    class Slow(Axes):
        def embed_documents(self, texts):
            started.set()
            assert release.wait(30)
            return super().embed_documents(texts)

    async with MemoryStore(location, Slow("a")) as store:
        adding = asyncio.create_task(store.add("a"))
        await asyncio.to_thread(started.wait)
        await store.scratch_set("meanwhile", 1)
        release.set()
        assert await store.get((await adding)["id"])


async def test_keywords_are_searched_while_the_query_is_embedded_with_no_connection_held(monkeypatch):
    scored, started, release = threading.Event(), threading.Event(), threading.Event()

    class Slow(Axes):
        def embed_query(self, text):
            if text == "slow cat":
                started.set()
                assert release.wait(30)
            return super().embed_query(text)

    bm25 = ranking.bm25
    monkeypatch.setattr(ranking, "bm25", lambda *arguments: (bm25(*arguments), scored.set())[0])
    # This store has a single connection.
    async with MemoryStore(":memory:", Slow("cat")) as store:
        gone = (await store.add("cat one"))["id"]
        await store.add("cat two")
        searching = asyncio.create_task(found(store, "slow cat"))
        assert await asyncio.to_thread(lambda: started.wait(30) and scored.wait(30))
        await store.delete(gone)
        release.set()
        assert await searching == ["cat two"]


@pytest.mark.parametrize("reply", [[], [[]], [[float("nan")]], [[1], [2]], None, OSError("down")])
async def test_failed_embedding_is_loud_and_stores_nothing(reply):
    class Broken(Axes):
        def embed_documents(self, texts):
            if isinstance(reply, Exception):
                raise reply
            return reply

    async with MemoryStore(":memory:", Broken()) as store:
        with pytest.raises(ModelError, match="Embedder Broken"):
            await store.add("x")
        assert (await store.list())["items"] == []


async def test_openai_compatible_endpoint_embeds_without_the_environments_key(monkeypatch):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body["model"]))
            vectors = Axes("cat", "dog").embed_documents([t.replace("feline", "cat") for t in body["input"]])
            data = [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]
            self.send_response(404 if body["model"] == "missing" else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data[::-1]}).encode())

    monkeypatch.setenv("OPENAI_API_KEY", "for-openai-only")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        embedder = OpenAIEmbedder("small", base_url=url)
        assert embedder.embed_documents(["cat", "dog"]) == [[1, 0], [0, 1]]
        store = MemoryStore(":memory:", embedder)
        await store.add("cat")
        await store.add("dog")
        assert await found(store, "feline") == ["cat", "dog"]
        assert set(requests) == {("/v1/embeddings", "Bearer none", "small")}
        with pytest.raises(ModelError, match="missing") as caught:
            await MemoryStore(":memory:", OpenAIEmbedder("missing", base_url=url)).add("x")
        server.shutdown()
    assert caught.value.status_code == 404


async def test_without_the_local_extra_search_is_by_keywords_with_one_warning(monkeypatch):
    monkeypatch.setattr(embedders, "find_spec", lambda name: None)
    with pytest.warns(UserWarning, match=r"pip install '.\[local\]'") as caught:
        store = MemoryStore(":memory:")
    await store.add("kettle")
    assert (await found(store, "kettles"), await found(store, "pot"), len(caught)) == (["kettle"], [], 1)
    with pytest.raises(InvalidArgument, match="embedder='local'"):
        MemoryStore(":memory:", "local")


async def test_environment_chooses_the_embedder(monkeypatch):
    monkeypatch.setenv("PLAIT_EMBEDDER", "none")
    async with MemoryStore(":memory:") as store:
        await store.add("cat")
        assert (await found(store, "cat"), await found(store, "feline")) == (["cat"], [])
    monkeypatch.setenv("PLAIT_EMBEDDER", "openai:small")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{free_port()}/v1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    async with MemoryStore(":memory:") as store:
        with pytest.raises(ModelError, match="Embedder small failed"):
            await store.add("cat")
    monkeypatch.setenv("PLAIT_EMBEDDER", "minilm")
    with pytest.raises(ValueError, match="PLAIT_EMBEDDER is 'local', 'none' or"):
        MemoryStore(":memory:")
