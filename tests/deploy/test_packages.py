"""The programs and the library, away from the checkout."""

import os
import subprocess

from programs import run, tiny_server

from server_process import DEFAULT_BIN

BUILD = DEFAULT_BIN.parent


def test_the_debian_package_serves_and_another_project_calls_it(tmp_path):
    # Packing runs the rules of `cmake --install`.
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    (package,) = tmp_path.glob("*.deb")
    assert "libgrpc++" in run("dpkg-deb", "--field", package, "Depends")
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    prefix, consumer = tmp_path / "root/usr", tmp_path / "consumer"
    run(
        "cmake",
        "-GNinja",
        "-Stests/deploy/consumer",
        "-B",
        consumer,
        f"-DCMAKE_PREFIX_PATH={prefix}",
    )
    run("cmake", "--build", consumer)
    with tiny_server(bin_folder=prefix / "bin") as server:
        assert run(consumer / "consumer", server.grpc_address) == "3 OK"
        assert server.nibble("health") == "SERVING\n"


def test_the_bundle_that_the_image_holds_serves_and_checks_its_health(tmp_path):
    bundle = tmp_path / "nibble"
    run("scripts/bundle", "--from", BUILD, "--output", bundle)
    with tiny_server(bin_folder=bundle / "bin") as server:
        environment = os.environ | {"NIBBLE_HTTP_LISTEN": server.http_address}
        run(bundle / "deploy/health.sh", env=environment)
        run(bundle / "deploy/smoke.sh", server.grpc_address)
        # grpcurl asks for reflection's v1 first, and would fall back on v1alpha without a word.
        assert server.metric("nibble_unknown_routes_total") == 0
    assert subprocess.run(bundle / "deploy/health.sh", env=environment).returncode != 0
