"""Steps done and time left, from the lines that Ninja prints."""

import re
from collections import deque

_COUNT = re.compile(r"\s*\[(\d{1,9})/(\d{1,9})\] ")
# The pace is that of the recent past, since steps that come from the cache take no time.
_WINDOW_SECONDS = 600
_LEAST_SECONDS = 30
_LEAST_STEPS = 10
# Earlier steps that went this many times as fast as the latest ones came from the cache.
_CACHED_PACE = 5


class Meter:
    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()
        self._total = 0

    def read(self, line: str, now: float) -> None:
        if not (found := _COUNT.match(line)):
            return
        done, self._total = int(found[1]), int(found[2])
        if self._marks and done < self._marks[-1][1]:
            self._marks.clear()
        self._marks.append((now, done))
        while len(self._marks) > _LEAST_STEPS and now - self._marks[0][0] > _WINDOW_SECONDS:
            self._marks.popleft()

    def _start_of_present_pace(self) -> tuple[float, int]:
        start, (now, done) = self._marks[0], self._marks[-1]
        while True:
            middle = next(mark for mark in self._marks if mark[0] >= (start[0] + now) / 2)
            earlier, later = middle[1] - start[1], done - middle[1]
            if middle == start or not later or earlier <= _CACHED_PACE * later:
                return start
            start = middle

    def __str__(self) -> str:
        if not self._marks:
            return ""
        (started, before), (now, done) = self._start_of_present_pace(), self._marks[-1]
        steps = f"step {done:,} of {self._total:,}"
        if now - started < _LEAST_SECONDS or done == before or done >= self._total:
            return steps
        seconds = (self._total - done) * (now - started) / (done - before)
        hours, minutes = divmod(max(1, round(seconds / 60)), 60)
        return f"{steps}, about {f'{hours} h ' if hours else ''}{minutes} min left"
