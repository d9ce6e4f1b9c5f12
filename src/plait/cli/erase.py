"""`plait erase-user`."""

import asyncio
from typing import Annotated

import typer

from plait.cli import stores
from plait.cli.options import DEFAULT_DB, DEFAULT_MEMORY, Db, Memory
from plait.cli.output import has_terminal, note, read_line, show
from plait.errors import InvalidArgument


def erase_user(
    user: Annotated[str, typer.Argument(help="The user's id.")],
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
    db: Db = DEFAULT_DB,
    memory: Memory = DEFAULT_MEMORY,
) -> None:
    """Erase a user's sessions, in every app, and their memory, for good."""
    no_sessions, no_memory = stores.is_missing(db), stores.is_missing(memory, for_memory=True)
    if no_sessions and no_memory:
        raise InvalidArgument(
            f"Nothing was erased: there is no database at '{db}', and no memory at '{memory}'."
        )
    if not yes:
        if not has_terminal():
            raise InvalidArgument("Nothing was erased: there is no terminal to ask at. Add --yes.")
        if read_line(f"Erase all sessions and memory of user {user!r}? [y/N] ").lower() not in ("y", "yes"):
            note("Nothing was erased.")
            raise typer.Exit(1)
    # Sessions first: that stops their runs, which might otherwise remember something new.
    show(f"Sessions erased: {stores.with_sessions(db, lambda service: service.erase_user(user)):,}.")
    if no_memory:
        note(f"There is no memory at '{memory}'.")
    show(f"Memory entries erased: {0 if no_memory else asyncio.run(_erase_memory(memory, user)):,}.")


async def _erase_memory(location: str, user: str) -> int:
    from plait.memory import MemoryStore

    async with MemoryStore(location, embedder=None) as store:
        count = await store.erase_user(user)
        await store.compact()
    return count
