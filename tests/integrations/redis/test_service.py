import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import needs, needs_autogen_07
from support.redis_server import BINARY

SERVE = Path(__file__).parents[3] / "examples" / "service" / "serve.py"


@pytest.fixture
def service(server):
    import httpx

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "PATH": f"{Path(BINARY).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"base_url": f"http://127.0.0.1:{port}/customers", "headers": {"Connection": "close"}}
    with (
        subprocess.Popen([sys.executable, SERVE, "--port", str(port)], env=environment) as process,
        httpx.Client(**options, timeout=60, trust_env=False) as http,
    ):
        try:
            workers = set()
            while len(workers) < 2:
                assert process.poll() is None
                try:
                    workers.add(http.post("/nobody/runs/0/stop").json()["worker"])
                except httpx.TransportError:
                    time.sleep(0.1)
            yield http
        finally:
            process.terminate()


@needs_autogen_07
@needs("fastapi", "uvicorn", "httpx", "agents")
def test_the_service_over_http(service):
    for run in range(500):  # until the stop request reaches the other worker
        with service.stream("POST", f"/acme/runs/{run}", params={"seconds_per_reply": 3600}) as response:
            lines = map(json.loads, response.iter_lines())
            running_on = next(lines)["worker"]
            stopped_on = service.post(f"/acme/runs/{run}/stop").json()["worker"]
            assert list(lines) == [{"stop_reason": "External termination requested"}]
        if stopped_on != running_on:
            break
    assert stopped_on != running_on

    def story(customer):
        text = service.post(f"/{customer}/runs/story", params={"seconds_per_reply": 0}).text
        return [json.loads(line) for line in text.splitlines()]

    assert story("acme")[-1]["stop_reason"].startswith("Maximum number of messages 9")
    assert story("acme")[-1]["stop_reason"].startswith("Budget 'acme' spent")
    assert len(story("acme")) == 2 and float(service.get("/acme/budget").json()["left_usd"]) == 0
    assert len(story("other")) == 10

    for customer in range(500):  # until one customer's approvals reach both workers
        legs = [service.post(f"/{customer}/payments{step}").json() for step in ("", *["/approve"] * 3)]
        assert [leg["waits_for_approval"] for leg in legs] == [True, True, True, False]
        assert legs[-1]["stop_reason"].startswith("Maximum number of tool calls 3")
        if len({leg["worker"] for leg in legs}) == 2:
            break
    assert len({leg["worker"] for leg in legs}) == 2
    assert service.post(f"/{customer}/payments/approve").status_code == 404
