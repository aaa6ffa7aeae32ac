"""Values that both Python and Lua need. A script reads one as `constants.NAME`, which costs it nothing."""

MAX_BATCH = 500
"""The most tasks that one script call handles."""

MAX_BATCH_BYTES = 2**20
"""A worker's script call takes no further task once it has this many bytes of messages or results."""

LEASE_SECONDS = 15
"""How long a claim lasts by default unless it is renewed."""

EXCLUSIVE_LEASE_FACTOR = 3
"""How many times as long it lasts if the attempt holds a uniqueness key or a permit."""

SMALLEST_CLOCK_STEP = 0.5
"""How many seconds Redis's clock must jump for the leases to be moved."""

CLOCK_KEPT = 7 * 86400
"""How many seconds a queue remembers what its workers have seen of Redis's clock."""

UNREADABLE_TYPE = "soloq:unreadable"
"""The type of the message that stands in for one that cannot be decoded."""

LONGEST_LABEL = 200
"""How many characters of a uniqueness key's text are stored."""

KEY_PREVIEW_BYTES = 1024
"""How much of its task's payload a cooling key keeps, to be shown and searched."""

LAST_PRINTABLE_TIME = 253_402_214_400
"""The latest Unix time that Go and Python can both show, in any time zone."""

LISTED_STATES = ("pending", "active", "scheduled", "retry", "archived", "completed")
"""The states that have one list or sorted set for the whole queue."""

ARCHIVE_MAX_AGE = 90 * 86400
"""How many seconds an archived task is kept, unless the queue has a limit of its own."""

ARCHIVE_SHARED_SIZE = 5000
"""How many archived tasks stay in the set that Go cuts to 9,999."""

ARCHIVE_MAX_CANCELLED = 10_000
"""How many cancelled tasks the archive keeps, unless the queue has a limit of its own."""

PIN = 6_000_000_000
"""Added to the retention of a task that a workflow waits for. It is 190 years, which no user may set."""

LONGEST_PIN = PIN + 100 * 365 * 86400
"""With the longest retention of a task's own. Go's durations end just after it."""

STREAM_MAX_EVENTS = 10_000
"""How many of its newest events a stream keeps."""

STREAM_MAX_BYTES = 8 * 2**20
"""How many bytes of them."""

STREAM_MAX_EVENT_BYTES = 2**20
"""The largest event, as JSON."""

STREAM_KEPT_IDLE = 86400
"""How many seconds the events of a live task are kept after the last one."""

STREAM_KEPT_ENDED = 300
"""How many seconds a stream outlives its task."""

ANY_SIGNAL = 2**32 - 1
"""In place of the CRC of a signal's name, for a run that waits for several."""

SHIELDED = 1
"""The phase of a run whose open steps clean up, so that a cancel spares them."""

UNDOING = 2
"""The phase of a run that has failed for good, and runs its undos."""

GRANTED, WAIT_LOCALLY, WAIT_LOCALLY_RESERVED, TOO_COSTLY = 0, -1, -2, -3
"""What a limit answers in place of a position in its line."""

LOCAL_WAIT_NEVER, LOCAL_WAIT_IF_RESERVED, LOCAL_WAIT_IF_FIRST = 0, 1, 2
"""When a task that lacks only a free permit may wait for it in its worker. Each includes the one before."""
