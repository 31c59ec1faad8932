"""What to catch around a decoder whose bytes may be damaged."""

import msgspec

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
