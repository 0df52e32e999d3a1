"""What a worker does about the prompts that have a source: whether to fetch their KV, and how to wait for it."""

from .scheduler import Scheduler
from .sequence import Sequence
from .step_times import StepTimes
from .transfer.receiver import Receiver

LONGEST_PAUSE = 4  # steps
PAUSE_PER_PROMPT = 1.6  # steps, beside one stream


def start_fetches(scheduler: Scheduler, receiver: Receiver, times: StepTimes | None) -> None:
    """Without `times`, every whole block that is missing is fetched."""
    undecided = [s for s in scheduler.running if s.source is not None and not receiver.is_fetching(s)]
    for sequence in undecided:
        if sequence.source is None or not scheduler.is_next(sequence):
            continue
        if sequence.computed >= sequence.reusable:
            sequence.source = None
        elif times is not None and _is_quicker_here(sequence, scheduler, receiver, times):
            sequence.source, sequence.paced = None, True
        else:
            receiver.fetch(sequence, sequence.source)


def _is_quicker_here(sequence: Sequence, scheduler: Scheduler, receiver: Receiver, times: StepTimes) -> bool:
    missing, tail = sequence.reusable - sequence.computed, len(sequence.tokens) - sequence.reusable
    # Step times say nothing of what images cost.
    if any(image.starts[-1] >= sequence.computed for image in sequence.images):
        return False
    reply = scheduler.cache.reply_tokens(sequence)
    if missing > max(scheduler.max_tokens, reply):
        return False
    here = sum(len(s.tokens) - s.computed for s in scheduler.running if s.source is None)
    there = sum(s.reusable - s.computed for s in scheduler.running if receiver.is_fetching(s))
    if reply:  # the source would have to compute it again first
        there += reply + missing
    # A fetch takes at least a step there before the step here, so one step that is twice as long beats it.
    spare = times.spare(here + tail)
    # So do several such steps, of which half is the streams', if the sources are twice as far behind.
    return missing <= min(spare, scheduler.max_tokens) or (spare > 0 and 2 * (here + missing) <= there)


def courtesy(running: list[Sequence]) -> float:
    """How many steps' time to pause after a step, on cores that are shared with the source.

    A step of a few streams is bound by memory, so it makes poor use of a core that prompts could have. The pause is
    two fifths of the step with one prompt waiting beside four streams, and grows as the prompts gain in number.
    """
    if any(sequence.paced and not sequence.streaming for sequence in running):
        return 0
    waiting = sum([sequence.source is not None for sequence in running])
    streams = sum([sequence.streaming for sequence in running])
    return min(LONGEST_PAUSE, PAUSE_PER_PROMPT * waiting / streams) if streams else 0
