"""The chart's PrometheusRule under promtool, beside those of other releases."""

import re

import pytest
import yaml
from chart import render
from programs import run

from server_process import ROOT

OWN = {"job": "chat-nibble", "namespace": "a"}
# The others differ from the first in the release's name alone, and in the namespace alone.
RELEASES = [("chat", "a"), ("code", "a"), ("chat", "b")]


@pytest.fixture(scope="module")
def rules():
    settings = {"serviceMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}}
    return [render(settings, *release)["PrometheusRule"]["spec"] for release in RELEASES]


def check(folder, rules, tests):
    files = [f"rules{index}.yml" for index in range(len(rules))]
    for file, spec in zip(files, rules, strict=True):
        (folder / file).write_text(yaml.safe_dump(spec))
    cases = {"rule_files": files, "evaluation_interval": "30s", "tests": tests}
    (folder / "cases.yml").write_text(yaml.safe_dump(cases))
    run("promtool", "test", "rules", folder / "cases.yml")


def scraped(series, release="chat", namespace="a"):
    labels = f'job="{release}-nibble",namespace="{namespace}"'
    return series.replace(',job="nibble"', "").replace("{", f"{{{labels},")


def test_each_alert_fires_for_its_own_release_alone(tmp_path, rules):
    """The cases of alerts_test.yml, with the same trouble in every release."""
    # PyYAML's other loaders would read promtool's 0x5 as a hexadecimal number.
    tests = yaml.load((ROOT / "tests/deploy/alerts_test.yml").read_bytes(), yaml.BaseLoader)[
        "tests"
    ]
    for test in tests:
        test["input_series"] = [
            one | {"series": scraped(one["series"], *release)}
            for one in test["input_series"]
            for release in RELEASES
            if 'job="node"' not in one["series"]
        ]
        for case in test.get("alert_rule_test", []):
            for alert in case["exp_alerts"]:
                alert["exp_labels"] |= OWN
                summary = alert["exp_annotations"]["summary"]
                alert["exp_annotations"]["summary"] = re.sub("^nibble", OWN["job"], summary)
        for case in test.get("promql_expr_test", []):
            for sample in case["exp_samples"]:
                sample["labels"] = scraped(sample["labels"])
                sample["value"] = float(sample["value"])
    check(tmp_path, rules[:1], tests)


def test_a_release_that_vanishes_is_down_while_the_others_serve(tmp_path, rules):
    series = [
        {"series": scraped('up{instance="one"}', *release), "values": values}
        for release, values in zip(RELEASES, ["1 stale", "1x5", "1x5"], strict=True)
    ]
    alert = {
        "exp_labels": OWN | {"severity": "critical"},
        "exp_annotations": {"summary": "chat-nibble has no replica to scrape"},
    }
    case = {"alertname": "NibbleDown", "eval_time": "3m", "exp_alerts": [alert]}
    check(tmp_path, rules, [{"interval": "1m", "input_series": series, "alert_rule_test": [case]}])


def test_every_series_of_every_rule_is_narrowed_to_the_release(rules):
    """A rule for `up`, or for a series of another name, could escape the chart's pattern."""
    (group,) = rules[0]["groups"]
    for rule in group["rules"]:
        rest = re.sub(r'[\w:]+\{job="chat-nibble",namespace="a"[^}]*\}', "", rule["expr"])
        rest = re.sub(r"\b(without|by|on) \([^)]*\)|\w+\(|\[\w+\]|\b(sum|bool|or|and)\b", "", rest)
        assert not re.search("[a-z]", rest), rule["expr"]
