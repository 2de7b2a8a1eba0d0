"""What can be checked of the Compose files without a Docker engine."""

import json
import os
import re
from pathlib import Path

import pytest
from programs import run

from server_process import DEFAULT_BIN, ROOT

LISTEN = {"NIBBLE_GRPC_LISTEN", "NIBBLE_HTTP_LISTEN"}


def services(target="gpu", **variables):
    files = ["-f", "deploy/compose.yaml"] + ["-f", "deploy/compose.cpu.yaml"] * (target == "cpu")
    command = ("docker-compose", "--env-file", os.devnull, *files, "config", "--format", "json")
    return json.loads(run(*command, env={"PATH": os.environ["PATH"], **variables}))["services"]


def published(service):
    return [(port.get("host_ip"), port["published"], port["target"]) for port in service["ports"]]


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_compose(target):
    every = services(target)
    nibble = every["nibble"]
    assert f" AS {nibble['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
    assert nibble["environment"]["NIBBLE_DEVICE"] == {"gpu": "cuda", "cpu": "cpu"}[target]
    assert ("nvidia" in str(nibble.get("deploy"))) == (target == "gpu")
    mounts = [volume for service in every.values() for volume in service["volumes"]]
    assert all(Path(mount["source"]).is_file() for mount in mounts if mount["type"] == "bind")


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_every_setting_of_the_server_is_passed_on(target):
    names = set(re.findall(r"\bNIBBLE_\w+", run(DEFAULT_BIN / "nibble-server", "--help")))
    assert names >= LISTEN | {"NIBBLE_API_KEY", "NIBBLE_MAX_CONTEXT"}
    variables = {name: str(index) for index, name in enumerate(sorted(names - LISTEN))}
    variables |= {"HF_TOKEN": "token", "NIBBLE_REQUEST_DEFAULTS": '{"stop": "a: #b"}'}
    environment = services(target, **variables)["nibble"]["environment"]
    assert {name: value for name, value in environment.items() if value is not None} == variables


def test_an_unset_variable_stays_unset_and_an_empty_one_empty():
    environment = services(NIBBLE_API_KEY="")["nibble"]["environment"]
    assert environment["NIBBLE_API_KEY"] == ""
    passed = {name for name, value in environment.items() if value is not None}
    assert passed == {"NIBBLE_MODEL", "NIBBLE_DEVICE", "NIBBLE_API_KEY"}
    # Docker removes a variable without a value from the container, even one that the image sets.
    assert not environment.keys() & re.findall(r"(\w+)=", (ROOT / "Dockerfile").read_text())


def test_only_composes_own_variables_publish_a_port_beyond_loopback():
    default = services(NIBBLE_GRPC_LISTEN="localhost:1", NIBBLE_HTTP_LISTEN="0.0.0.0:2")["nibble"]
    assert published(default) == [("127.0.0.1", "50051", 50051), ("127.0.0.1", "8000", 8000)]
    assert not LISTEN & default["environment"].keys()
    moved = services(PUBLISH_GRPC="[::1]:9001", PUBLISH_HTTP="0.0.0.0:9002")["nibble"]
    assert published(moved) == [("::1", "9001", 50051), ("0.0.0.0", "9002", 8000)]


def test_docker_waits_for_the_drain():
    assert services()["nibble"]["stop_grace_period"] == "40s"
    slow = services(NIBBLE_UNREADY_SECONDS="5", NIBBLE_DRAIN_SECONDS="120")
    assert slow["nibble"]["stop_grace_period"] == "2m15s"
