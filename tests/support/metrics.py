"""Reads a service's Prometheus metrics."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from shoal.admin import direct_opener


def scrape(service, key=""):
    """By name, followed by the values of any labels but the model's."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(service.url + "/metrics", headers=headers)
    with direct_opener(service.tls).open(request) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        " ".join(
            [s.name.removeprefix("shoal_"), *(v for k, v in s.labels.items() if k != "model_name")]
        ): s.value
        for family in families
        for s in family.samples
    }
