"""Reads Prometheus metrics in the text exposition format."""

import re

from deploy.fleet.http_client import fetch_text


def scrape_metric(address, name, *label_filters):
    """Returns the value of each series of `name` whose label set contains every filter string."""
    series = re.findall(rf"^{name}{{(.*)}} (\S+)$", fetch_text(address, "/metrics"), re.MULTILINE)
    return [
        float(value)
        for labels, value in series
        if all(label_filter in labels for label_filter in label_filters)
    ]
