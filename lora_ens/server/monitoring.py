"""What the server has seen lately: Prometheus metrics, and whether traffic has drifted."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

# A tenth of familiar prompts have such a novelty. Even at twice that, the limit is seven standard
# deviations away.
WINDOW, NOVEL, DRIFTED_AT = 200, 0.9, 80


class Drift:
    """Over the last distinct prompts, so that one which is sent often counts once."""

    def __init__(self) -> None:
        self._novel: dict[int, bool] = {}

    def add(self, prompt: Hashable, novelty: float) -> None:
        self._novel.pop(key := hash(prompt), None)
        self._novel[key] = novelty > NOVEL
        if len(self._novel) > WINDOW:
            del self._novel[next(iter(self._novel))]

    @property
    def drifted(self) -> bool:
        return sum(self._novel.values()) >= DRIFTED_AT


class Monitor:
    def __init__(self, queued: Callable[[], int]) -> None:
        self.registry, self.drifts = CollectorRegistry(), dict[str, Drift]()
        shared: dict[str, Any] = {"namespace": "lora_ens", "registry": self.registry}
        Gauge("queued_prompts", "Prompts waiting or being answered.", **shared).set_function(queued)
        self.latency = Histogram("request_seconds", "Time to answer a request.", ["model"], **shared)
        self._drifted = Gauge(
            "drifted", "Whether recent prompts are unlike the calibration data.", ["model"], **shared
        )
        self._prompts, self._abstained, self._unfamiliar = (
            Counter(f"{own}_prompts", f"Prompts that were {own}.", ["model"], **shared)
            for own in ("answered", "abstained", "unfamiliar")
        )

    def restart(self, name: str) -> None:
        """For a model that was just loaded."""
        self.drifts[name] = Drift()
        self._drifted.labels(name).set_function(lambda: self.drifts[name].drifted)

    def add(self, name: str, prompts: Iterable[Hashable], predictions: Iterable[Any]) -> None:
        for prompt, p in zip(prompts, predictions):
            self._prompts.labels(name).inc()
            self._abstained.labels(name).inc(bool(getattr(p, "abstain", None)))
            self._unfamiliar.labels(name).inc(bool(getattr(p, "unfamiliar", None)))
            if (novelty := getattr(p, "novelty", None)) is not None:
                self.drifts[name].add(prompt, novelty)
