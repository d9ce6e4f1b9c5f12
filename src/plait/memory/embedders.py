"""Models that turn text into vectors."""

import json
import os
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from importlib.util import find_spec
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Protocol, cast, runtime_checkable

from plait.errors import InvalidArgument, ModelError, describe, needs_extra

if TYPE_CHECKING:
    from fastembed.text.onnx_embedding import OnnxTextEmbedding
    from openai import OpenAI

    from plait.memory.backends.base import Floats

_MODEL_FILE = "onnx/model_quantized.onnx"
_loading = threading.Lock()


@runtime_checkable
class Embedder(Protocol):
    """What a store needs of an embedding model. Any LangChain `Embeddings` fits. It runs in a thread."""

    def embed_documents(self, texts: list[str], /) -> Sequence[Sequence[float]]: ...

    def embed_query(self, text: str, /) -> Sequence[float]: ...


class OpenAIEmbedder:
    """An OpenAI-compatible `/embeddings` endpoint.

    Without `base_url` it is OpenAI's, or `OPENAI_BASE_URL`, with the key in `OPENAI_API_KEY`.
    """

    def __init__(self, model_name: str, api_key: str | None = None, base_url: str | None = None) -> None:
        self.model_name = model_name
        self._base_url = base_url
        # The environment's key is not sent to another server. A local one needs none, but the SDK does.
        self._api_key = api_key or ("none" if base_url else None)

    @cached_property
    def _client(self) -> "OpenAI":
        from openai import OpenAI

        return OpenAI(api_key=self._api_key, base_url=self._base_url, timeout=60)

    def embed_documents(self, texts: list[str], /) -> list[list[float]]:
        """A vector for each text."""
        # The SDK's own reply objects take milliseconds to build for each vector.
        body = {"model": self.model_name, "input": texts, "encoding_format": "float"}
        reply = json.loads(self._client.post("/embeddings", body=body, cast_to=bytes))
        return [item["embedding"] for item in sorted(reply["data"], key=lambda item: item.get("index", 0))]

    def embed_query(self, text: str, /) -> list[float]:
        """The vector of a query."""
        return self.embed_documents([text])[0]


class VectorWithWords(list[float]):
    """A text's vector, with a vector for each of its words as the model read them in that text."""

    def __init__(self, values: list[float], words: list[str], word_vectors: "Floats") -> None:
        super().__init__(values)
        self.words = words
        self.word_vectors = word_vectors


class LocalEmbedder:
    """MiniLM on the CPU. It is downloaded once, and loaded once for each process."""

    model_name = "Xenova/all-MiniLM-L6-v2"

    def embed_documents(self, texts: list[str], /) -> list[list[float]]:
        if len(texts) == 1:
            return [self.embed_query(texts[0])]
        # One text at a time: the quantised model's output would depend on the others in a batch.
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            return list(pool.map(self.embed_query, texts))

    def embed_query(self, text: str, /) -> list[float]:
        import numpy as np

        with _loading:
            model = _local_model(self.model_name)
        # `TextEmbedding.embed` gives only the mean of these.
        tokens = model.onnx_embed([text]).model_output[0]
        (encoding,) = model.tokenize([text])
        words, rows = [], []
        for word, group in groupby(enumerate(encoding.word_ids), key=itemgetter(1)):
            places = [place for place, _ in group]
            if word is not None and encoding.tokens[places[0]] != "[UNK]":
                words.append(text[encoding.offsets[places[0]][0] : encoding.offsets[places[-1]][1]])
                rows.append(tokens[places[0] : places[-1] + 1].sum(axis=0))
        mean = tokens.mean(axis=0)
        word_vectors = np.array(rows, np.float32).reshape(len(words), len(mean))
        return VectorWithWords((mean / np.linalg.norm(mean)).tolist(), words, word_vectors)


def choose(embedder: object) -> Embedder | None:
    if embedder is None or isinstance(embedder, Embedder):
        return embedder
    if embedder != "auto":
        raise InvalidArgument(
            f"embedder={embedder!r:.80} can't be used. Pass 'auto', None for keywords alone, "
            "an OpenAIEmbedder or a LangChain Embeddings."
        )
    choice = os.environ.get("PLAIT_EMBEDDER", "").strip()
    if choice == "none":
        return None
    if choice.startswith("openai:") and choice != "openai:":
        return OpenAIEmbedder(choice.removeprefix("openai:"))
    if choice not in ("", "local"):
        raise InvalidArgument(f"PLAIT_EMBEDDER is 'local', 'none' or 'openai:MODEL', not {choice!r:.80}.")
    if choice or find_spec("fastembed"):
        return LocalEmbedder()
    warnings.warn(
        "Memory is searched by keywords alone. To search by meaning too, run in Plait's folder: "
        "pip install '.[local]'. To keep to keywords with no warning, pass embedder=None, "
        "or set PLAIT_EMBEDDER=none.",
        stacklevel=3,
    )
    return None


@cache
def _local_model(name: str) -> "OnnxTextEmbedding":
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with needs_extra("local", "The local embedding model"):
        import onnxruntime  # type: ignore[import-untyped]
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType

    onnxruntime.disable_telemetry_events()
    folder = _download(name)
    alias = f"plait/{name}"
    if all(known["model"] != alias for known in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(alias, PoolingType.MEAN, True, ModelSource(hf=name), 384, _MODEL_FILE)
    loaded = TextEmbedding(alias, cache_dir=folder, specific_model_path=folder, threads=1, cuda=False)
    return cast("OnnxTextEmbedding", loaded.model)


def _download(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        for file in (_MODEL_FILE, "config.json", "tokenizer_config.json", "tokenizer.json"):
            cached = try_to_load_from_cache(name, file)
            path = cached if isinstance(cached, str) else hf_hub_download(name, file)
    except Exception as error:
        raise ModelError(
            f"The embedding model {name} could not be downloaded from huggingface.co ({describe(error)}). "
            "Try again with a connection, or pass embedder=None to search by keywords alone.",
            retryable=True,
        ) from error
    return os.path.dirname(path)
