"""Reads a service's Prometheus metrics."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def scrape(service):
    """By name, followed by the values of any labels but the model's."""
    with urllib.request.urlopen(service.url + "/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        " ".join(
            [s.name.removeprefix("shoal_"), *(v for k, v in s.labels.items() if k != "model_name")]
        ): s.value
        for family in families
        for s in family.samples
    }
