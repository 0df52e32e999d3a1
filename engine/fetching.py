"""Decides, for each prompt that has a source, between fetching its missing KV and computing it here."""

from .scheduler import Scheduler
from .step_times import StepTimes
from .transfer.receiver import Receiver


def start_fetches(scheduler: Scheduler, receiver: Receiver, times: StepTimes | None) -> None:
    """Without `times`, every whole block that is missing is fetched."""
    undecided = [s for s in scheduler.running if s.source is not None and not receiver.is_fetching(s)]
    local = sum(len(s.tokens) - s.computed for s in scheduler.running if s.source is None) if undecided else 0
    for sequence in undecided:
        if sequence.source is None or not scheduler.is_next(sequence):
            continue
        missing, tail = sequence.reusable - sequence.computed, len(sequence.tokens) - sequence.reusable
        # Step times say nothing of what images cost.
        plain = all(image.starts[-1] < sequence.computed for image in sequence.images)
        if missing <= 0 or (times is not None and plain and times.beats_fetching(local + tail, missing)):
            sequence.source = None
            local += missing + tail
        else:
            receiver.fetch(sequence, sequence.source)
