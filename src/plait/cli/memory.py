"""`plait memory`: read and change a memory store."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from plait.cli.options import DEFAULT_MEMORY, Cursor, Limit, Memory
from plait.cli.output import note, printable
from plait.cli.stores import is_missing
from plait.errors import InvalidArgument

if TYPE_CHECKING:
    from plait.memory import AgentMemory, Entry, MemoryStore

T = TypeVar("T")

app = typer.Typer(help="Read and change agents' memory.", no_args_is_help=True)

_SKIPPED_SHOWN = 20

Agent = Annotated[str | None, typer.Option(help="Act as this agent: its private memory, and 'shared'.")]
User = Annotated[str | None, typer.Option(help="Act for this user.")]
Namespace = Annotated[str | None, typer.Option(help="A namespace, such as 'shared'.")]
Tags = Annotated[list[str] | None, typer.Option("--tag", help="A tag. Repeat it for several.")]
Private = Annotated[bool, typer.Option("--private", help="With --agent, leave out 'shared'.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
KeywordsOnly = Annotated[bool, typer.Option("--keywords-only", help="Don't load the embedding model.")]
ForceUnsafe = Annotated[bool, typer.Option("--force-unsafe", help="Store text that looks like a credential.")]
Id = Annotated[str, typer.Argument(help="The entry's id.")]


@app.command()
def add(
    content: Annotated[str, typer.Argument(help="The text, or - to read standard input.")],
    title: Annotated[str | None, typer.Option(help="A title, which is searched too.")] = None,
    key: Annotated[str | None, typer.Option(help="Replace the entry that has this key.")] = None,
    tags: Tags = None,
    namespace: Namespace = None,
    force_unsafe: ForceUnsafe = False,
    agent: Agent = None,
    user: User = None,
    memory: Memory = DEFAULT_MEMORY,
    keywords_only: KeywordsOnly = False,
    as_json: Json = False,
) -> None:
    """Remember a text, and print its id."""
    text = _standard_input() if content == "-" else content
    added = _run(
        _store(memory, embed=not keywords_only),
        lambda store: _handle(store, agent, user).add(text, title, tags, namespace, force_unsafe, key=key),
    )
    _print(added, as_json, added["id"])


@app.command()
def search(
    query: Annotated[str, typer.Argument(help="Plain text, with no operators.")],
    limit: Annotated[int, typer.Option("--limit", "--top-k", help="How many to show.")] = 10,
    tags: Tags = None,
    namespace: Namespace = None,
    private: Private = False,
    agent: Agent = None,
    user: User = None,
    memory: Memory = DEFAULT_MEMORY,
    keywords_only: KeywordsOnly = False,
    as_json: Json = False,
) -> None:
    """Find entries by their words and meaning."""
    shared = _include_shared(agent, namespace, private)
    hits = _run(
        _store(_existing(memory), embed=not keywords_only),
        lambda store: _handle(store, agent, user).search(query, limit, namespace, tags, shared),
    )
    shown = [f"{hit['rank']}. ({hit['score']:.2f}) {_describe(hit)}" for hit in hits]
    _print(hits, as_json, "\n\n".join(shown) or "Nothing was found.")


@app.command("list")
def list_entries(
    limit: Limit = 20,
    cursor: Cursor = None,
    tags: Tags = None,
    namespace: Namespace = None,
    private: Private = False,
    agent: Agent = None,
    user: User = None,
    memory: Memory = DEFAULT_MEMORY,
    as_json: Json = False,
) -> None:
    """Show entries, newest first."""
    shared = _include_shared(agent, namespace, private)
    page = _run(
        _store(_existing(memory)),
        lambda store: _handle(store, agent, user).list(
            namespace=namespace, tag_filter=tags, include_shared=shared, limit=limit, cursor=cursor
        ),
    )
    nothing = "There are no entries here. 'plait memory owners' shows which agents and users have some."
    _print(
        page, as_json, ("\n\n".join(map(_describe, page["items"])) or nothing) + _more(page["next_cursor"])
    )


@app.command()
def show(
    id: Id, agent: Agent = None, user: User = None, memory: Memory = DEFAULT_MEMORY, as_json: Json = False
) -> None:
    """Show an entry with its earlier versions."""

    async def read(store: "MemoryStore") -> None:
        handle = _handle(store, agent, user)
        if (entry := await handle.get(id)) is None:
            raise _not_found(id)
        history = await handle.history(id)
        earlier = [f"Until {old['replaced_at'][:19]}:\n{_indented(old['content'])}" for old in history[::-1]]
        _print({**entry, "history": history}, as_json, "\n\n".join([_describe(entry), *earlier]))

    _run(_store(_existing(memory)), read)


@app.command()
def delete(
    id: Id, agent: Agent = None, user: User = None, memory: Memory = DEFAULT_MEMORY, as_json: Json = False
) -> None:
    """Delete an entry and its history for good."""
    if not _run(_store(_existing(memory)), lambda store: _handle(store, agent, user).delete(id)):
        raise _not_found(id)
    _print({"deleted": id}, as_json, f"Deleted {id}.")


@app.command("forget-conversation")
def forget_conversation(
    session: Annotated[str, typer.Argument(help="The session's id.")],
    app_name: Annotated[str, typer.Option("--app", help="The app's name, as an entry's origin shows it.")],
    user: Annotated[str, typer.Option(help="The session's user.")],
    memory: Memory = DEFAULT_MEMORY,
    as_json: Json = False,
) -> None:
    """Remove what a conversation wrote to memory, and restore what it replaced."""
    count = _run(
        _store(_existing(memory)),
        lambda store: store.forget_conversation(app_name=app_name, user_id=user, session_id=session),
    )
    nothing = f"Memory has nothing from session {session!r} of app {app_name!r} and user {user!r}."
    _print({"entries": count}, as_json, f"Entries that it had a part in: {count:,}." if count else nothing)


@app.command()
def owners(
    limit: Limit = 100,
    cursor: Cursor = None,
    user: User = None,
    memory: Memory = DEFAULT_MEMORY,
    as_json: Json = False,
) -> None:
    """Show which users and agents have entries."""
    page = _run(_store(_existing(memory)), lambda store: store.owners(user, limit=limit, cursor=cursor))
    rows = [
        f"{owner['entries']:>8,}  {owner['namespace']}"
        + (f"  user {name}" if (name := owner["user_id"]) else "")
        for owner in page["items"]
    ]
    _print(page, as_json, ("\n".join(rows) or "There are no entries.") + _more(page["next_cursor"]))


@app.command()
def index(
    path: Annotated[Path, typer.Argument(help="A folder of notes and documents, or one file.")],
    recursive: Annotated[bool, typer.Option(help="Go into subfolders.")] = True,
    namespace: Namespace = None,
    force_unsafe: ForceUnsafe = False,
    agent: Agent = None,
    user: User = None,
    memory: Memory = DEFAULT_MEMORY,
    keywords_only: KeywordsOnly = False,
    as_json: Json = False,
) -> None:
    """Make files searchable. Run it again after a change: only what changed is redone."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Indexing", total=None)
        report = _run(
            _store(memory, embed=not keywords_only),
            lambda store: _handle(store, agent, user).index(
                path,
                recursive,
                namespace,
                force_unsafe=force_unsafe,
                progress=lambda done, total: bar.update(task, completed=done, total=total),
            ),
        )
    lines = [f"Skipped {item['path']}: {item['reason']}" for item in report["skipped"]]
    if len(lines) > _SKIPPED_SHOWN:
        # Those that were tried, and failed, come last.
        lines[:-_SKIPPED_SHOWN] = [f"Skipped {len(lines) - _SKIPPED_SHOWN:,} more files, which --json names."]
    summary = "Files: {files:,}. Chunks: {added:,} added, {unchanged:,} unchanged, {removed:,} removed."
    _print(report, as_json, "\n".join([*lines, summary.format_map(report)]))


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(help="Where to write. An earlier export there is replaced.")],
    agent: Agent = None,
    user: User = None,
    memory: Memory = DEFAULT_MEMORY,
    as_json: Json = False,
) -> None:
    """Write the whole store as Markdown or, with --agent or --user, what they see."""
    if is_missing(memory, for_memory=True):
        raise InvalidArgument(f"There is no memory at '{memory}' to export.")
    whole = agent is None and user is None
    count = _run(
        _store(memory), lambda store: (store if whole else _handle(store, agent, user)).export(folder)
    )
    _print({"entries": count}, as_json, f"Entries exported to {folder}: {count:,}.")


@app.command("import")
def import_from(
    folder: Annotated[Path, typer.Argument(help="An export, or one of its files.")],
    memory: Memory = DEFAULT_MEMORY,
    keywords_only: KeywordsOnly = False,
    as_json: Json = False,
) -> None:
    """Add an export's entries, each for the agent and user that had it."""
    count = _run(_store(memory, embed=not keywords_only), lambda store: store.import_from(folder))
    _print({"entries": count}, as_json, f"Entries imported: {count:,}.")


@app.command()
def compact(memory: Memory = DEFAULT_MEMORY) -> None:
    """Wipe what was deleted from the database's files."""
    _run(_store(_existing(memory)), lambda store: store.compact())


@app.command()
def mcp(
    agent: Annotated[str, typer.Option(help="The agent whose memory the client uses.")],
    user: User = None,
    memory: Memory = DEFAULT_MEMORY,
    keywords_only: KeywordsOnly = False,
) -> None:
    """Serve one agent's memory to an MCP client, such as an editor, on standard input and output."""
    from plait.memory.mcp_server import memory_server

    store = _store(memory, embed=not keywords_only)
    _run(store, lambda store: memory_server(store.for_agent(agent, user)).run_stdio_async())


def _store(location: str, embed: bool = False) -> "MemoryStore":
    from plait.memory import MemoryStore

    return MemoryStore(location, "auto" if embed else None)


def _existing(location: str) -> str:
    """The location, or an empty store in place of a file that reading would create."""
    if not is_missing(location, for_memory=True):
        return location
    note(f"There is no memory at '{location}' yet.")
    return ":memory:"


def _run(store: "MemoryStore", work: Callable[["MemoryStore"], Awaitable[T]]) -> T:
    async def main() -> T:
        async with store:
            return await work(store)

    return asyncio.run(main())


def _handle(store: "MemoryStore", agent: str | None, user: str | None) -> "AgentMemory":
    return store.unbound(user) if agent is None else store.for_agent(agent, user)


def _include_shared(agent: str | None, namespace: str | None, private: bool) -> bool | None:
    if agent is not None and namespace is not None:
        raise InvalidArgument("An agent reads its own memory and 'shared'. Leave out --agent or --namespace.")
    if private and agent is None:
        raise InvalidArgument("--private needs --agent.")
    return False if private else None


def _standard_input() -> str:
    from plait.decoding import decode
    from plait.memory.checks import MAX_CONTENT

    # No character takes more than four bytes.
    most = 4 * (MAX_CONTENT + 2)
    if len(data := sys.stdin.buffer.read(most + 1)) > most:
        raise InvalidArgument(f"The entry is longer than the limit of {MAX_CONTENT:,} characters.")
    return decode(data).rstrip("\n")


def _not_found(id: str) -> InvalidArgument:
    return InvalidArgument(f"There is no entry {id!r} here. Give the --agent and --user that it belongs to.")


def _describe(entry: "Entry") -> str:
    facts = [entry["id"], entry["namespace"], entry["updated_at"][:19]]
    facts += [f"by {entry['author']}"] if entry["author"] else []
    if entry["source"]:
        facts.append(f"{entry['source']}:{entry['line']}" if entry["line"] else entry["source"])
    facts += [f"key {entry['key']}"] if entry["key"] else []
    if origin := entry["origin"]:
        facts.append(f"from app {origin['app_name']}, session {origin['session_id']}")
    facts += [f"#{tag}" for tag in entry["tags"]]
    text = entry["content"] if entry["value"] is None else json.dumps(entry["value"], ensure_ascii=False)
    body = f"{entry['title']}\n{text}" if entry["title"] else text
    if origin and origin["quote"]:
        body += f"\nLearned from: {json.dumps(origin['quote'], ensure_ascii=False)}"
    return "  ".join(facts).replace("\n", " ") + "\n" + _indented(body)


def _indented(text: str) -> str:
    return "    " + text.replace("\n", "\n    ")


def _more(cursor: str | None) -> str:
    return f"\n\nFor more, add: --cursor {cursor}" if cursor else ""


def _print(data: object, as_json: bool, text: str) -> None:
    typer.echo(json.dumps(data, indent=2) if as_json else printable(text))
