"""What a Linux or Android device says of its processor and its temperature."""

from typing import Any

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

Readings = dict[str, list[str]]


def read_sensors(device: Transport) -> Readings:
    readings: Readings = {}
    for line in device.run(_SCRIPT, "reading the sensors").splitlines():
        key, _, values = line.partition(":")
        readings.setdefault(key.strip(), []).extend(values.split())
    return readings


def sensor_figures(before: Readings, after: Readings) -> dict[str, Any]:
    """`throttled` and `celsius` are None where the device does not tell."""

    def numbers(readings: Readings, key: str) -> list[int]:
        return [int(value) for value in readings.get(key, ()) if value.isdigit()]

    cooling, events = numbers(after, "cooling"), numbers(after, "events")
    throttled = any(cooling) or sum(events) > sum(numbers(before, "events"))
    features = after.get("Features") or after.get("flags", [])
    return {
        "cpu_features": [name for name in _FEATURES if name in features],
        "throttled": throttled if cooling or events else None,
        "celsius": max((value / 1000 for value in numbers(after, "temperature") if value < 150_000), default=None),
    }
