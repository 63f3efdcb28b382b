import os
import sys

from tests.support.processes import sync_http, wait_until


def test_a_gateway_alone_is_healthy_while_it_has_a_broker(site):
    url = site.gateway("--stack", "speech").url
    assert [sync_http.get(f"{url}/health{query}").status_code for query in ("", "?only=gateway")] == [
        503,
        200,
    ]
    site.broker.kill()
    wait_until(lambda: sync_http.get(f"{url}/health?only=gateway").status_code == 503)


def test_the_gateway_starts_on_a_python_that_was_built_with_old_headers(site, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import socket; vars(socket).pop('TCP_NOTSENT_LOWAT', None)")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    url = site.gateway(fork=False, PYTHONPATH=path).url
    assert sync_http.get(f"{url}/health?only=gateway").status_code == 200
