"""Metrics as Prometheus text, from one process or from several."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def reading(name: str, meaning: str, values: Mapping[Any, float], *labels: str) -> Metric:
    """Values that are read only when asked for. Each key is a tuple, with a text for each label."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"tasuki_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def render(families: Iterable[Metric], **labels: str) -> str:
    """With these labels on every sample."""
    labelled = list(map(copy, families))
    for family in labelled:
        family.samples = [each._replace(labels=each.labels | labels) for each in family.samples]
    return generate_latest(_Collected(labelled)).decode()


def merge(texts: Iterable[str]) -> str:
    """The format allows each family only once."""
    families: dict[str, Metric] = {}
    for text in texts:
        for family in text_string_to_metric_families(text):
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
    return render(families.values())
