"""Programs that were written for a release keep working: its names, flags, routes and protos stay.

Each file in fixtures/released lists what a release added. None is ever edited.
"""

import json
from pathlib import Path

import pytest

import jax_engine
from jax_engine.serving.cli import parse
from tests.support import surface

RELEASES = sorted((Path(__file__).parents[1] / "fixtures/released").iterdir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_has_gone_or_changed(release, engine, served, tiny_model):
    report = jax_engine.plan(tiny_model, "v6e-1")
    results = engine.info, engine.model_info, engine.stats, engine.memory_plan
    today = {
        *surface.python_lines(*results, report, report.speed_limits, jax_engine.doctor()),
        *surface.flag_lines(parse),
        *surface.route_lines(json.loads(served.fetch("/openapi.json")[1])),
        *surface.proto_lines(),
    }
    released = release.read_text().splitlines()
    assert len(released) > 500
    assert [line for line in released if line not in today] == []
