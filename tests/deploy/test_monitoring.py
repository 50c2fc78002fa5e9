"""The dashboard's and the alerts' queries, on a real Prometheus that scrapes a real server."""

import contextlib
import json
import math
import re
import shutil
import sys
import urllib.parse
import urllib.request

import numpy as np
import pytest
import yaml

import haversack
from haversack.planning import Planner
from haversack.step.report import StepReport
from tests.calls import SMALL, dense
from tests.deploy.programs import ALERTS, COMPOSE, DASHBOARD, ROOT, daemon, run
from tests.servers import Server, free_port, wait_until

BOARD = json.loads(DASHBOARD.read_text())
PANELS = [panel for panel in BOARD["panels"] if panel["type"] != "row"]
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


class Prometheus:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"

    def api(self, path, parameters=()):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return json.load(response)["data"]

    def values(self, query):
        return [float(one["value"][1]) for one in self.api("query", {"query": query})["result"]]


def send_traffic(server):
    """Seven calls: two solves, a cache hit, an unproven plan, two refusals and a job's report."""
    sizes = np.random.default_rng(0).integers(10**6, 10**7, 60)
    with haversack.Client(server.target) as client:
        client.solve(**SMALL)
        client.solve(**SMALL)
        client.solve(**dense(200, 2_000_000))
        client.solve(sizes, sizes + 10**6, int(sizes.sum()) // 2, effort=1)
        for _ in range(2):
            with pytest.raises(haversack.LimitExceeded):
                client.solve(**dense(100, 10**14))
    Planner(server.target).tell(
        StepReport(2**36, 2**36, 2**36 + 1, 2**34, 0.25, True, False, offloaded_bytes=2**33)
    )


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Has Compose's settings, and scrapes itself too, as a job that no panel may show."""
    folder, prometheus = tmp_path_factory.mktemp("prometheus"), Prometheus()
    with contextlib.ExitStack() as stack:
        server = Server("--memory-limit=2GiB")
        stack.callback(server.kill)
        settings = yaml.safe_load((COMPOSE / "prometheus.yaml").read_text())
        settings["global"]["scrape_interval"] = "200ms"
        [job] = settings["scrape_configs"]
        job["static_configs"] = [{"targets": [server.metrics_target]}]
        other = {"job_name": "other", "static_configs": [{"targets": [prometheus.address]}]}
        settings["scrape_configs"].append(other)
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(settings))
        shutil.copy(ALERTS, folder)
        flags = [
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={prometheus.address}",
        ]
        # Scraped before the traffic, because rate() sees only what follows the first sample.
        stack.enter_context(
            daemon(folder, "prometheus", *flags, ready=lambda: prometheus.values("up") == [1, 1])
        )
        send_traffic(server)
        wait_until(lambda: prometheus.values("sum(grpc_server_handled_total)") == [7])
        yield prometheus


@pytest.fixture(scope="module")
def interpolate(prometheus):
    """Fills in variables as Grafana does when each is at "All"."""
    values = {"$__rate_interval": "10m", "$__range": "1h"}

    def fill(text):
        return re.sub(r"\$\w+", lambda name: values[name[0]], text)

    for variable in BOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            [option] = prometheus.api(f"label/{label}/values", {"match[]": fill(series)})
            values[f"${variable['name']}"] = variable.get("allValue", option)
    return fill


def test_the_json_is_what_its_source_gives(tmp_path):
    run(sys.executable, ROOT / "deploy/grafana/dashboard.py", tmp_path / "fresh.json")
    assert json.loads((tmp_path / "fresh.json").read_text()) == BOARD, "run `make dashboard`"


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_panel_is_described_and_has_data(panel, prometheus, interpolate):
    assert panel["description"]
    assert panel["fieldConfig"]["defaults"]["unit"]
    assert panel["targets"]
    for target in panel["targets"]:
        assert target["datasource"]["uid"] == "${datasource}"
        query = interpolate(target["expr"])
        assert any(map(math.isfinite, prometheus.values(query))), query
        named = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        for series in prometheus.api("query", {"query": query})["result"]:
            assert named <= series["metric"].keys()
        for selector in re.findall(r"\w+{.*?}", target["expr"]):
            assert 'job=~"$job", instance=~"$instance"' in selector


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Replicas up", 1),
        ("Solver revisions", 1),
        ("Not OK", 2 / 7),
        ("Answered without solving", 1 / 6),
        ("Unproven plans", 1 / 2),
    ],
)
def test_panels_agree_with_the_traffic(title, expected, prometheus, interpolate):
    [[target]] = [panel["targets"] for panel in PANELS if panel["title"] == title]
    assert max(prometheus.values(interpolate(target["expr"]))) == pytest.approx(expected)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_every_series_that_an_alert_names_exists(rule, prometheus):
    selectors = re.findall(r"\w+{.*?}", rule["expr"], re.DOTALL)
    assert selectors
    for selector in selectors:
        assert prometheus.values(selector), selector
    for codes in re.findall(r'grpc_code[=!]~"(.*?)"', rule["expr"]):
        assert set(codes.split("|")) <= set(prometheus.api("label/grpc_code/values"))


def test_the_alerts_are_loaded(prometheus):
    [group] = prometheus.api("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in RULES]
