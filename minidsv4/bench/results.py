"""What the cases measure: printed as it comes, and kept as JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from minidsv4.errors import StartupError


class CaseError(Exception):
    """A case could not measure what its name says."""


@dataclass(frozen=True)
class Measurement:
    case: str  # the kind of measurement, named as in `--cases`, or `startup`
    name: str
    seconds: float
    floor_seconds: float | None
    figures: dict[str, float | None]  # the case's other numbers


def describe_options(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())


def report(name: str, seconds: float, floor: float | None = None, note: str = "") -> None:
    ratio = f"{floor * 1e3:8.2f} ms floor {seconds / floor:5.2f}×" if floor else ""
    print(f"{name:<48}{seconds * 1e3:10.2f} ms  {ratio:<25} {note}".rstrip(), flush=True)


@dataclass
class Results:
    """The file is rewritten after each measurement, so that a run which is cut short leaves one."""

    model: str
    path: Path | None = None
    device: str | None = None  # unknown for a server at a URL
    options: dict[str, Any] = field(default_factory=dict)  # that the flags give every engine
    link_bytes_per_second: float | None = None  # from host memory, if a floor needs it
    peak_gpu_bytes: int | None = None  # under `--gpu-memory`
    measurements: list[Measurement] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # the cause, by case or load

    def add(
        self,
        case: str,
        name: str,
        seconds: float,
        floor: float | None = None,
        note: str = "",
        **figures: float | None,
    ) -> None:
        report(name, seconds, floor, note)
        self.record(Measurement(case, name, seconds, floor, figures))

    def record(self, measurement: Measurement) -> None:
        self.measurements.append(measurement)
        self.save()

    def fail(self, case: str, cause: str) -> None:
        print(f"{case} FAILED: {cause}", flush=True)
        self.failures[case] = cause
        self.save()

    def save(self) -> None:
        if self.path is None:
            return
        content = asdict(self)
        del content["path"]
        try:
            self.path.write_text(json.dumps(content, indent=1) + "\n")
        except OSError as error:
            raise StartupError(f"cannot write {self.path}: {error.strerror}") from None
