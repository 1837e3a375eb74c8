"""A board's power mode, temperature and throttling, as far as Linux shows them."""

import re
import time
from pathlib import Path

from pytorch_mpi.agent.sysfs import read_setting
from pytorch_mpi.cluster.records import Health

# The cooling devices that slow a processor down, unlike fans.
_THROTTLES = re.compile(r"cpufreq|devfreq|throttle-alert|Processor|powerclamp")


class HealthLog:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._sampled_at = time.monotonic()
        self._earlier_events = self._overcurrent_events()
        self._health = Health()

    def sample(self) -> Health:
        """Return the health since this log was made."""
        now, so_far = time.monotonic(), self._health
        interval, self._sampled_at = now - self._sampled_at, now
        celsius = [n / 1000 for n in self._numbers("sys/class/thermal/thermal_zone*/temp")]
        is_throttled, events = self._is_throttled(), self._overcurrent_events()
        self._health = Health(
            self._power_mode(),
            max([*celsius, *filter(None, [so_far.highest_celsius])], default=None),
            so_far.throttled_seconds
            if is_throttled is None
            else (so_far.throttled_seconds or 0) + interval * is_throttled,
            None if events is None else events - (self._earlier_events or 0),
            max(celsius, default=None),
        )
        return self._health

    def _numbers(self, pattern: str) -> list[int]:
        texts = map(read_setting, self._root.glob(pattern))
        return [int(text) for text in texts if text.isdecimal()]

    def _overcurrent_events(self) -> int | None:
        counts = self._numbers("sys/class/hwmon/hwmon*/oc?_event_cnt")
        return sum(counts) if counts else None

    def _is_throttled(self) -> bool | None:
        devices = self._root.glob("sys/class/thermal/cooling_device*")
        throttles = (each for each in devices if _THROTTLES.search(read_setting(each / "type")))
        states = [read_setting(each / "cur_state") for each in throttles]
        return any(state.isdecimal() and int(state) > 0 for state in states) if states else None

    def _power_mode(self) -> str | None:
        status = re.search(r"pmode:0*(\d+)", read_setting(self._root / "var/lib/nvpmodel/status"))
        if not status:
            return None
        listing = read_setting(self._root / "etc/nvpmodel.conf")
        name = re.search(rf"(?m)^\s*<\s*POWER_MODEL\s+ID={status[1]}\s+NAME=([\w-]+)", listing)
        return name[1] if name else None
