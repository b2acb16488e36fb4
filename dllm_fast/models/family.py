"""What differs between the official samplers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    schedule: str  # a key of `decoding.schedule.SCHEDULES`
    ranks_tempered: bool  # positions are ranked after the temperature, not before it
    opens_chats: bool  # a chat starts with the model's `opening_ids`, as a plain prompt does


FAMILIES = {
    "llada": Family(schedule="even", ranks_tempered=False, opens_chats=True),
    "dream": Family(schedule="timed", ranks_tempered=True, opens_chats=False),
}
