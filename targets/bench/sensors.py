"""What a Linux or Android device says of its processor and its temperature."""

from targets.bench.records import Sensors
from targets.bench.transports import Transport

_CPU = "/sys/devices/system/cpu/cpu[0-9]*"
_SCRIPT = f"""
grep -m 1 -E '^(Features|flags)' /proc/cpuinfo
for f in /sys/class/thermal/thermal_zone*/temp; do [ -r $f ] && echo "temperature: $(cat $f)"; done
for f in {_CPU}/thermal_throttle/*_throttle_count; do [ -r $f ] && echo "events: $(cat $f)"; done
for d in /sys/class/thermal/cooling_device*; do grep -qi cpu $d/type && echo "cooling: $(cat $d/cur_state)"; done
f=/sys/devices/platform/soc/soc:firmware/get_throttled; [ -r $f ] && echo "cooling: $((0x$(cat $f) & 14))"
true
"""
_FEATURES = "asimd asimddp i8mm bf16 sve sve2 sme atomics avx2 fma avx512f avx512_vnni avx512vbmi gfni".split()
_MAX_CELSIUS = 150  # a hotter reading is from a sensor that is not connected

type Readings = dict[str, list[str]]


def read_sensors(device: Transport) -> Readings:
    readings: Readings = {}
    for line in device.run(_SCRIPT, "reading the sensors").splitlines():
        key, _, values = line.partition(":")
        readings.setdefault(key.strip(), []).extend(values.split())
    return readings


def _numbers(readings: Readings, key: str) -> list[int]:
    return [int(value) for value in readings.get(key, ()) if value.isdecimal()]


def sensor_figures(before: Readings, after: Readings) -> Sensors:
    """`throttled` and `celsius` are None where the device does not tell."""
    cooling = _numbers(after, "cooling")
    events = _numbers(after, "events")
    throttled = any(cooling) or sum(events) > sum(_numbers(before, "events"))
    features = after.get("Features") or after.get("flags", [])
    degrees = [millidegrees / 1000 for millidegrees in _numbers(after, "temperature")]
    return Sensors(
        cpu_features=[name for name in _FEATURES if name in features],
        throttled=throttled if cooling or events else None,
        celsius=max((value for value in degrees if value < _MAX_CELSIUS), default=None),
    )
