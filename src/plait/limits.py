"""The stated limits on sizes. The manual lists them, under Guarantees."""

__all__: list[str] = []

# Of one stored value: a message, a tool's result, or a write to a state key.
MAX_VALUE_BYTES = 16 * 2**20
MAX_VALUE_DEPTH = 64
# Of a message with new input, and of the answers in one request.
MAX_MESSAGE_PARTS = 5000

DEFAULT_MAX_BODY_BYTES = 4 * 2**20
# Validating a request costs far more for each JSON value than for each byte. A higher limit of bytes raises this too.
MAX_BODY_VALUES = 100_000
# An AG-UI client resends its whole thread, so its body may be this many times as large. What is new in it may not.
THREAD_BODY_FACTOR = 16
# Of the tools, and of the context, that an AG-UI front end sends with a message.
MAX_FRONT_END_TOOLS = 128
MAX_FRONT_END_BYTES = 2**20
# A page of events or steps ends with the item that takes its JSON past this size.
MAX_PAGE_BYTES = 4 * 2**20

# Of one session, and of one user's schedules. Senders that race may pass the first two by a few.
MAX_QUEUED_MESSAGES = 100
MAX_UNREAD_SIGNALS = 100
MAX_SIGNAL_BYTES = 2**20
MAX_SCHEDULES = 100
MAX_APPROVERS = 50

MAX_RECORDING_BYTES = 256 * 2**20
MAX_CASE_FILE_BYTES = 2**20
