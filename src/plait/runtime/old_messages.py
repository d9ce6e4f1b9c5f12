"""Deciding, as a run opens a session, whether its old messages are loaded."""

from plait.runtime.run import Run
from plait.sessions.deferred import DeferredChunks, TreesWithDeferred
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.sessions.slices import SliceReader

# Fewer old messages than this are loaded, whether or not they will be read.
FEW_MESSAGES = 512
# What an unloaded message counts towards the size of the session's cache.
_UNLOADED_BYTES = 150


async def defer_old_messages(run: Run, count: int) -> None:
    """Leave about the first `count` messages in the database, unless this Runner's code is known to read such."""
    writer, settings, blobs = run.writer, run.settings, run.writer.cache.blobs
    if isinstance(blobs.trees, TreesWithDeferred):
        if settings.reads_old_messages or blobs.trees.deferred.is_loaded:
            old = await blobs.trees.deferred.load()
            blobs.trees, blobs.deferred = {**old.trees, **blobs.trees}, ()
            blobs.size += old.size
        return
    if count < FEW_MESSAGES or settings.reads_old_messages or STATE_KEY_MESSAGES in writer.cache.lists:
        return

    def note_read() -> None:
        settings.reads_old_messages = True

    reader = SliceReader(writer.storage, writer.key)
    if sizes := await reader.first_chunks(run.head.state.get(STATE_KEY_MESSAGES), count):
        deferred = DeferredChunks(writer.storage, writer.key, sizes, note_read)
        blobs.trees, blobs.deferred = TreesWithDeferred(blobs.trees, deferred), sizes
        blobs.size += _UNLOADED_BYTES * count
