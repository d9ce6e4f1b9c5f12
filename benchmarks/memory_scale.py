"""How `add` and `search` grow with the store, as ratios within one run.

    python benchmarks/memory_scale.py [--entries 100000] [--neighbour POSTGRESQL_URL]

The store is filled in large transactions, with random vectors, to save time. The timed calls use
the real model, in a new process whose peak memory is reported.

With --neighbour, it measures instead whether a small agent's searches change when another agent puts that
many entries into the same database. Give it an empty one.
"""

import argparse
import asyncio
import multiprocessing
import re
import resource
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from memory_corpus import Corpus

from plait.memory import MemoryStore
from plait.memory.embedders import LocalEmbedder, VectorWithWords
from plait.memory.tables import entries

ROUNDS = 100
SIZE = 384


class Filler(LocalEmbedder):
    """While a session has a `topic`, its entries get vectors near that one in place of the model's."""

    topic = None
    random = np.random.default_rng(0)

    def embed_documents(self, texts):
        if self.topic is None:
            return super().embed_documents(texts)
        return [self._made_up(re.findall(r"\w+", text)) for text in texts]

    def _made_up(self, words):
        values = self.topic + 2 * self.random.standard_normal(SIZE)
        return VectorWithWords(
            values.tolist(), words, self.random.random((len(words), SIZE), np.float32) - 0.5
        )


async def fill(path, count):
    """Write the rows that `add` would, in sessions of 25, with one transaction for many."""
    corpus, filler = Corpus(seed=1), Filler()
    async with MemoryStore(path, filler) as store:
        first = await store.for_agent("reader").add(corpus.entry())
        engine, place = store._engine, {"user_id": "", "namespace": first["namespace"], "author": "reader"}
        for start in range(1, count, 500):
            with engine.write_transaction("") as db:
                for number in range(start, min(start + 500, count)):
                    if number % 25 == 1:
                        filler.topic, session = filler.random.standard_normal(SIZE), entries.new_id()
                    record = entries.Record(content=corpus.entry(), session_id=session, **place)
                    entries.insert(db, record, *engine.embed([record.text]))


async def timed(call):
    start = time.perf_counter()
    await call
    return 1000 * (time.perf_counter() - start)


async def compare_adds(small, large, embedder):
    corpus, times = Corpus(seed=2 if embedder else 3), ([], [])
    async with MemoryStore(small, embedder) as few, MemoryStore(large, embedder) as many:
        for _ in range(ROUNDS):
            text = corpus.entry()
            for store, kept in zip((few, many), times, strict=True):
                kept.append(await timed(store.for_agent("reader").add(text)))
    at_few, at_many = map(median, times)
    mode = "with the model" if embedder else "with no model"
    print(f"add {mode}: {at_few:.2f} ms at 100, {at_many:.2f} ms at full size: {at_many / at_few:.2f}x")


async def compare_searches(large, count):
    corpus, model = Corpus(seed=4), LocalEmbedder()
    async with MemoryStore(large) as store:
        memory = store.for_agent("reader")
        print(f"first search, which loads the vectors: {await timed(memory.search(corpus.query())):.0f} ms")
        matrix = np.random.default_rng(0).standard_normal((count, SIZE), np.float32)
        bare, steady, after_write = [], [], []
        for _ in range(ROUNDS):
            query = corpus.query()
            start = time.perf_counter()
            matrix @ np.array(model.embed_query(query), np.float32)
            bare.append(1000 * (time.perf_counter() - start))
            steady.append(await timed(memory.search(query)))
            await memory.add(corpus.entry())
            after_write.append(await timed(memory.search(corpus.query())))
    print(f"embedding the query and a bare product: {median(bare):.1f} ms")
    for name, times in (("search", steady), ("search after a write", after_write)):
        print(f"{name}: {median(times):.1f} ms: {median(times) / median(bare):.2f}x")


async def beside_a_neighbour(url, count):
    # Imported here to stay out of the other benchmark's peak memory.
    from langgraph.store.base import PutOp

    corpus, filler, user = Corpus(seed=5), Filler(), "benchmark"
    texts = [corpus.entry() for _ in range(50)]
    async with MemoryStore(url, filler) as store, MemoryStore(":memory:") as apart:
        small, yardstick = store.for_agent("small", user), apart.for_agent("small")

        async def search_for_each():
            hits, ratios = [], []
            for text in texts:
                hits.append([hit["content"] for hit in await small.search(text)])
                ratios.append(await timed(small.search(text)) / await timed(yardstick.search(text)))
            return hits, median(ratios)

        try:
            for text in texts:
                await small.add(text)
                await yardstick.add(text)
            hits_before, before = await search_for_each()
            # The neighbour has the same words, and vectors near that of one of the small agent's entries.
            large = store.for_agent("large", user).as_langgraph_store()
            for start in range(0, count, 500):
                filler.topic = 100 * np.array(filler.embed_query(texts[start // 500 % len(texts)]))
                await large.abatch(
                    PutOp(("agent-runtime:large",), str(number), {"text": corpus.entry()})
                    for number in range(start, min(start + 500, count))
                )
            hits, after = await search_for_each()
        finally:
            await store.erase_user(user)
    first = sum(found[0] == text for found, text in zip(hits, texts, strict=True))
    same = sum(old == new for old, new in zip(hits_before, hits, strict=True))
    print(f"beside {count:,} entries, {first} of {len(texts)} come first for their own text")
    print(f"{same} of {len(texts)} searches give the same top ten as before")
    print(f"search, against an in-memory store of its own: {before:.2f}x before, {after:.2f}x after")


def measure(small, large, count):
    asyncio.run(compare_adds(small, large, "auto"))
    asyncio.run(compare_searches(large, count))
    asyncio.run(compare_adds(small, large, None))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak memory, with the bare product's own matrix: {peak / 1e6:.0f} MB")
    with closing(sqlite3.connect(large)) as db:
        (words,) = db.execute("SELECT sum(pgsize) FROM dbstat WHERE name LIKE '%word_vectors%'").fetchone()
    print(
        f"file: {large.stat().st_size / 1e6:.0f} MB, of which word vectors {words / 1e6:.0f} MB", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--neighbour", metavar="POSTGRESQL_URL")
    options = parser.parse_args()
    count = options.entries
    if options.neighbour:
        asyncio.run(beside_a_neighbour(options.neighbour, count))
        return
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.db"), Path(folder, "large.db")
        asyncio.run(fill(small, 100))
        asyncio.run(fill(large, count))
        print(f"{count:,} entries", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure, small, large, count).result()


if __name__ == "__main__":
    main()
