"""The virtual machine's memory, as its native code and Python both see it."""

from enum import IntEnum

from lamella.backends.memory import ALIGNMENT

SIZE_CLASSES = 64  # A block of class n has 2**n bytes.
IMMORTAL = 1 << 62  # The reference count of an object whose memory is not the heap's.
HELD = 1 << 61  # The same for a session's tensor that has one reference, and so may be updated.


class Special(IntEnum):
    """The first registers. All are 64-bit words."""

    COUNTER = 0  # The instruction to run next, or the one that paused.
    POOL = 1  # The addresses of the pool, of its `walk` and `partition`, and of the status words.
    WALK = 2
    PARTITION = 3
    STATUS = 4
    ARENA = 5  # One arena serves every program, since only one runs at a time.
    ARENA_BYTES = 6
    HEAP_BYTES = 7  # As far as blocks were asked for: the rest of each is not touched.
    WANTED_BYTES = 8  # What the heap or the arena was asked for, and lacked.
    FREE_LISTS = 9  # For each size class, the address of a free block, or 0.
    COUNT = FREE_LISTS + SIZE_CLASSES


class Pause(IntEnum):
    """Why the interpreter has returned. Only DONE and REQUEST have finished their instruction."""

    DONE = 0
    REQUEST = 1  # For Python to do something, such as making a plan.
    CLOCK = 2  # A second has passed, so Python should handle signals.
    HEAP = 3
    ARENA = 4
    FAILED = 5


class Field(IntEnum):
    """The header of an *object*: a dense tensor, a sequence of tensors' addresses, or nothing."""

    REFERENCES = 0  # In a free block, the address of the next.
    SIZE_CLASS = 1
    ROOM = 1  # The same word of an immortal object: the bytes that may be written in place.
    FORM = 2  # Its element type, its kind and its rank, in bit fields.
    DATA = 3
    BYTES = 4
    SIZES = 5


RANK_MASK, SEQUENCE, ABSENT, TYPE_SHIFT = 63, 64, 128, 8
SEQUENCE_HEADER_BYTES = ALIGNMENT
