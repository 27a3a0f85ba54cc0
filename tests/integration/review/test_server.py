"""TLS, reverse proxies and start-up errors, on loopback sockets."""

import socket
import ssl

import httpx
import pytest

from daemon.errors import FundusdError, SettingsError
from daemon.review.server import run_http_server, run_review_site

TIMEOUT_SECONDS = 60


def test_review_settings_with_public_host_require_tls_or_proxy(create_review_harness):
    with pytest.raises(SettingsError, match=r"review: host 0\.0\.0\.0 would send patients' data unencrypted"):
        create_review_harness("host = '0.0.0.0'")


def test_review_site_with_tls_sets_secure_cookie_and_strict_csp(create_review_harness, server_key_pair):
    certificate_path, key_path = server_key_pair
    harness = create_review_harness(f"certificate = '{certificate_path}'\nkey = '{key_path}'")
    tls_context = ssl.create_default_context(cafile=certificate_path)
    with run_review_site(harness.site) as url:
        response = httpx.get(f"{url}/login", verify=tls_context, trust_env=False, timeout=TIMEOUT_SECONDS)
    assert "Secure" in response.headers["set-cookie"]
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert "unsafe" not in response.headers["content-security-policy"]


@pytest.mark.parametrize(("proxy_address", "expected_status"), [("127.0.0.1", 200), ("192.0.2.1", 403)])
def test_forwarded_proto_header_is_trusted_only_from_declared_proxy(
    create_review_harness, proxy_address, expected_status
):
    harness = create_review_harness(f"host = '0.0.0.0'\nproxies = ['{proxy_address}']")
    loopback_settings = harness.settings.review.model_copy(update={"host": "127.0.0.1"})
    with (
        run_http_server(harness.app, loopback_settings),
        httpx.Client(base_url=loopback_settings.url, trust_env=False, timeout=TIMEOUT_SECONDS) as client,
    ):
        assert client.get("/login").status_code == 403
        assert client.get("/login", headers={"x-forwarded-proto": "https"}).status_code == expected_status


def test_review_site_with_port_in_use_names_the_setting(review_harness):
    with (
        socket.create_server(("127.0.0.1", review_harness.settings.review.port)),
        pytest.raises(FundusdError, match=r"Change review\.host"),
    ):
        run_review_site(review_harness.site).__enter__()


def test_http_server_with_mismatched_key_names_the_cause(review_harness, server_key_pair):
    paths = dict.fromkeys(("certificate", "key"), server_key_pair.certificate_path)
    with pytest.raises(FundusdError, match="matching pair"):
        run_http_server(review_harness.app, review_harness.settings.review.model_copy(update=paths)).__enter__()
