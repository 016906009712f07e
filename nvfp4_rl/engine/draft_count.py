"""How many tokens to draft. A draft pays if it adds more tokens to a step than time, and both are measured."""

_COUNTS = (0, 1, 2, 3, 5, 7, 11)  # each has CUDA graphs of its own, so there are few
_SOONEST_TRIAL, _LATEST_TRIAL = 4, 128  # in steps
_MEMORY = 256  # about how many sequences' drafts the acceptance rests on
_LEAST_GAIN = 1.01


class DraftCount:
    """Keeps to one count, and now and then tries the next higher or lower one for a step.

    Costs change with the batch and its contexts, so a trial is compared only with the steps just before it.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self._counts = [*(count for count in _COUNTS if count < most), most]
        self._count = min(most, 2)
        self._checked = [0.0] * most  # for each draft, how often all before it were accepted
        self._accepted = [0.0] * most
        self._usual: tuple[int, float] | None = None  # the batch and the seconds of the last steps with `_count`
        self._upward = True
        self._interval = _SOONEST_TRIAL
        self._until_trial = self._interval

    def choose(self) -> int:
        """Return the count for the next decoding step."""
        self._until_trial -= 1
        if self._until_trial > 0:
            return self._count
        self._until_trial = self._interval
        place = self._counts.index(self._count)
        if place in (0, len(self._counts) - 1):
            self._upward = place == 0
        return self._counts[place + (1 if self._upward else -1)]

    def observe(self, batch: int, count: int, accepted: list[int], seconds: float | None) -> None:
        """Take note of a step. The first of its shape has no `seconds`, since it records a graph."""
        self._add_acceptance(count, accepted)
        usual = self._usual[1] if self._usual and self._usual[0] == batch else None
        if count == self._count:
            if seconds is not None:
                self._usual = batch, seconds if usual is None else (3 * usual + seconds) / 4
            if self._usual and usual is None and self._interval > 8 * _SOONEST_TRIAL:  # another batch, other costs
                self._interval = self._until_trial = 8 * _SOONEST_TRIAL
        elif seconds is None or usual is None:
            self._until_trial = min(self._until_trial, _SOONEST_TRIAL)
        elif self.tokens_a_pass(count) / seconds > _LEAST_GAIN * self.tokens_a_pass(self._count) / usual:
            self._count = count
            self._usual = batch, seconds
            self._interval = self._until_trial = _SOONEST_TRIAL
        else:
            self._upward = not self._upward
            self._interval = min(2 * self._interval, _LATEST_TRIAL)

    def tokens_a_pass(self, count: int) -> float:
        """Return how many to expect. A draft that has seldom been checked is taken to be like the one before it."""
        tokens = chance = 1.0
        rate = 0.5
        for checked, accepted in zip(self._checked[:count], self._accepted, strict=False):
            rate = (accepted + 2 * rate) / (checked + 2)
            chance *= rate
            tokens += chance
        return tokens

    def _add_acceptance(self, count: int, accepted: list[int]) -> None:
        checked = len(accepted)
        for place in range(count):
            passed = sum(each > place for each in accepted)
            kept = _MEMORY / (_MEMORY + checked)
            self._checked[place] = kept * self._checked[place] + checked
            self._accepted[place] = kept * self._accepted[place] + passed
            checked = passed
