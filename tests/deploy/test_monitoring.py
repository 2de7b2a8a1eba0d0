"""The dashboard and the alerts, on a real Prometheus."""

import json
import math
import re
import urllib.parse
from http.client import HTTPConnection

import yaml
from programs import run, running, tiny_server

from api import eventually
from server_process import ROOT, free_addresses

(GROUP,) = yaml.safe_load((ROOT / "deploy/alerts.yml").read_bytes())["groups"]
ALERTS = [rule for rule in GROUP["rules"] if "alert" in rule]


def test_each_alert_has_a_case_and_a_runbook_entry():
    run("promtool", "test", "rules", "tests/deploy/alerts_test.yml")
    names = [rule["alert"] for rule in ALERTS]
    tested = re.findall(r"alertname: (\w+)", (ROOT / "tests/deploy/alerts_test.yml").read_text())
    assert list(dict.fromkeys(tested)) == names
    assert re.findall(r"^## (Nibble\w+)", (ROOT / "docs/runbook.md").read_text(), re.M) == names


def has_data(address, query):
    connection = HTTPConnection(address)
    try:
        connection.request("GET", "/api/v1/query?" + urllib.parse.urlencode({"query": query}))
        response = connection.getresponse()
    except ConnectionError:
        return False
    assert response.status in (200, 503), query
    series = json.load(response)["data"]["result"] if response.status == 200 else []
    return any(math.isfinite(float(one["value"][1])) for one in series)


def test_every_query_returns_data(tmp_path):
    dashboard = json.loads((ROOT / "deploy/grafana/dashboard.json").read_bytes())
    queries = {
        target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    }
    queries |= {re.sub(r" (>|==) [\d.]+$", "", rule["expr"]) for rule in ALERTS}
    assert len(queries) > 25

    with tiny_server("--draft-tokens", 3, "--lora-dir", ROOT / "tests/data/adapters") as server:
        config = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_bytes())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(ROOT / "deploy" / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [server.http_address]
        (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
        (address,) = free_addresses(1)
        flags = (f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}")

        def all_have_answered():
            server.generate_together([{"prompt": "Hello " * 40, "max_tokens": 8}] * 4)
            server.generate(prompt="Hello", max_tokens=2, model="llama-bf16-all")
            queries.difference_update([query for query in queries if has_data(address, query)])
            print(queries)
            return not queries

        with running("prometheus", *flags, f"--web.listen-address={address}"):
            eventually(all_have_answered)


def test_gateways_find_one_series_of_each_of_vllms_names():
    with tiny_server() as server:
        assert "vllm:" not in server.get("/metrics")[1]
    with tiny_server("--vllm-metrics", "--kv-cache-tokens", 1024) as server:
        server.generate(prompt="Hello", max_tokens=3, ignore_eos=True)
        text = server.get("/metrics")[1]
        assert server.metric("vllm:generation_tokens_total") == 3
        assert server.metric("nibble_device_info", 'device="cpu"') == 1
    for name in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"):
        assert len(re.findall(rf"^vllm:{name}{{", text, re.M)) == 1
    (labels,) = re.findall(r"^vllm:cache_config_info{(.*)} 1$", text, re.M)
    sizes = dict(re.findall(r'(\w+)="(\d+)"', labels))
    assert int(sizes["block_size"]) * int(sizes["num_gpu_blocks"]) == 1024
