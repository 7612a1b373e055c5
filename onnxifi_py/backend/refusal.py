"""Why a node is not offloaded: words for people, and a code for programs."""

from __future__ import annotations

from enum import StrEnum


class Code(StrEnum):
    """A backend gives the first three, and the core the others."""

    DECLINED = "declined"  # for a cause that only its words tell
    OPEN_SHAPE = "open-shape"  # fixed shapes may lift it
    LIMIT = "limit"  # they would not
    FAILED = "failed"  # the backend raised when it was asked
    NOT_LISTED = "not-listed"
    DENIED = "denied"
    STEERED = "steered"
    OPSET = "opset"
    BODY = "body"
    TIED = "tied"  # to a node that stays behind
    TOO_LARGE = "too-large"
    CAPACITY = "capacity"
    BOUNDS = "bounds"  # on the size or number of regions
    CONSTANT = "constant"


class Refusal(str):
    """A reason in words, with its `code`.

    >>> reason = Refusal("the batch must be fixed", "open-shape")
    >>> reason.upper(), reason.code is Code.OPEN_SHAPE
    ('THE BATCH MUST BE FIXED', True)
    """

    code: Code

    def __new__(cls, text: str, code: str = Code.DECLINED) -> Refusal:
        refusal = super().__new__(cls, text)
        refusal.code = Code(code)
        return refusal

    @classmethod
    def of(cls, answer: object, code: str = Code.DECLINED) -> Refusal | None:
        """A hook's answer as a Refusal, with this code unless it has one. None if it accepts."""
        if not answer or isinstance(answer, Refusal):
            return answer if isinstance(answer, Refusal) and answer else None
        return cls(answer if isinstance(answer, str) else "the backend declines it", code)
