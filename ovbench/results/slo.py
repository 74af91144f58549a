"""A latency objective (SLO), as --slo writes it."""

import re
from typing import NamedTuple

from ovbench.system.errors import InputError

USUAL_SLO = "ttft=2s,tpot=200ms"  # MLPerf's limits for 70B models.
_LIMIT = re.compile(r"(ttft|tpot)\s*(?:<=|[=:<])\s*(\d+\.?\d*|\.\d+)\s*(ms|s)")


class Slo(NamedTuple):
    ttft_ms: float | None = None
    tpot_ms: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Slo":
        limits: dict[str, float] = {}
        for part in text.lower().strip(", ").split(","):
            found = _LIMIT.fullmatch(part.strip())
            if not found or not 0 < float(found[2]) < 1e9 or f"{found[1]}_ms" in limits:
                raise InputError(
                    f"--slo {text}: give ttft, tpot or both, each with its unit, as in {USUAL_SLO}."
                )
            limits[f"{found[1]}_ms"] = round(float(found[2]) * (1000 if found[3] == "s" else 1), 6)
        return cls(**limits)

    def __str__(self) -> str:
        return ",".join(
            f"{name}={_duration(ms, '')}" for name, ms in zip(("ttft", "tpot"), self, strict=True) if ms
        )

    @property
    def in_words(self) -> str:
        parts = zip(("the first token", "each later token"), self, strict=True)
        return " and ".join(f"{_duration(ms, ' ')} for {what}" for what, ms in parts if ms)

    def strain(self, ttft_ms: float | None, tpot_ms: float | None) -> float:
        """The larger share of its limit. Above 1, the SLO is broken."""
        pairs = zip((ttft_ms, tpot_ms), self, strict=True)
        return max(((taken or 0) / limit for taken, limit in pairs if limit), default=0)


def _duration(ms: float, space: str) -> str:
    value, unit = (ms / 1000, "s") if ms >= 1000 else (ms, "ms")
    return f"{value:.9f}".rstrip("0").rstrip(".") + space + unit
