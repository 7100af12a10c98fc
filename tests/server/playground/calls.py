"""A run of the playground, with no browser."""

import json
from contextlib import closing


def run(site, **body):
    with closing(site.send("/playground/run", body)) as connection:
        lines = connection.getresponse().read().decode().split("\n\n")[:-2]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def joined(events, side, field):
    return "".join(event.get(field, "") for event in events if event.get("side") == side)
