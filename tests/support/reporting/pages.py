"""Runs the command in this process, and reads its page with Python's own HTML parser."""

import json
from html.parser import HTMLParser

from typer.testing import CliRunner

from paceline.cli import app

HOSTILE = "</title></style><script>document.title='x'</script><img src=x onerror=\"alert(1)\">&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.path, self.tags, self.attributes, self._texts = path, set(), set(), []
        self.feed(source := path.read_text(encoding="utf-8"))
        self.source, self.text = source, " ".join(" ".join(self._texts).split())
        assert not self.tags & {"script", "img", "link", "iframe", "a", "object", "use", "image"}
        assert not [name for name in self.attributes if name.startswith("on") or name in ("src", "href")]
        assert "url(" not in source and "@import" not in source

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)


def report(directory, folder):
    arguments = ["report", str(directory), "--output", str(folder / "page.html")]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    return Page(folder / "page.html")


def history(directory):
    return json.loads((directory / "history.json").read_text())


def losses(directory):
    return {interval["stop"]: interval.get("loss") for interval in history(directory)["intervals"]}


def points(directory, name, evaluation=None):
    (found,) = [s for s in history(directory)["series"] if (s["name"], s["evaluation"]) == (name, evaluation)]
    return dict(found["points"])


def write_history(directory, times, *, stalled=0.0, **fields):
    """Of 100 steps. `times` has each worker's milliseconds a step in data, compute, exchange, waiting and other."""
    seconds, phases = sum(times[0]) / 10 + stalled, ("data", "compute", "exchange", "waiting", "other")
    interval = {"start": 0, "stop": 100, "steps": 100, "began": 0, "ended": seconds, "seconds": seconds, "loss": 1.0}
    workers = [
        {"index": index, "host": f"node-{index}", "gradients": 100, "examples": 800}
        | {phase: own / 10 for phase, own in zip(phases, spent, strict=True)}
        for index, spent in enumerate(times)
    ]
    whole = {"version": 1, "time": 1e9, "at": seconds, "intervals": [interval | {"stalled": stalled}]}
    directory.mkdir(exist_ok=True)
    (directory / "history.json").write_text(json.dumps(whole | {"workers": workers} | fields))
    return directory
