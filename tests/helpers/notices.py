"""Notices as the sentences that a user of Python reads."""

from truetune.notices import recorded_notices


class _Sentences(list):
    def append(self, record):
        super().append(str(record))

    def __contains__(self, record):
        return super().__contains__(str(record))


def said_notices():
    """Like `recorded_notices`, but the list fills with each notice's text and remedy."""
    return recorded_notices(_Sentences())
