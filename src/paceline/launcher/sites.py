"""Opens the site that a plan calls for: this machine, or a Ray cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from paceline.errors import UsageError
from paceline.launcher.options import LaunchOptions
from paceline.launcher.output import Console
from paceline.launcher.plan import JobPlan
from paceline.launcher.site import Site


@contextmanager
def open_site(options: LaunchOptions, plan: JobPlan, console: Console, scripts: Sequence[str] = ()) -> Iterator[Site]:
    """Opens the site of a new job, with the coordinator's port. `scripts` are the files that tasks will run."""
    listen = None if "listen" not in options.values else str(options.values["listen"])
    if plan.ray is None:
        with Site(console) as site:
            site.listen(listen, options.name("listen"))
            yield site
        return
    if find_spec("ray") is None:
        raise UsageError('Running on Ray needs the `ray` extra. In a clone of Paceline, run: pip install ".[ray]"')
    from paceline.launcher.on_ray.site import open_ray_site

    with open_ray_site(options, plan, console, listen, scripts) as site:
        yield site
