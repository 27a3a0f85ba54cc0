"""LDAP authentication against Debian's slapd."""

import shutil
import socket
import subprocess
import threading
import time

import pytest

from daemon.errors import FundusdError
from daemon.review.auth.ldap import check_ldap_directory
from tests.support.orthanc import find_free_port
from tests.support.review import PASSWORD

SLAPD_PATH = shutil.which("slapd", path="/usr/sbin")
SLAPADD_PATH = shutil.which("slapadd", path="/usr/sbin")
BASE_DN = "dc=example,dc=org"
LDAP_PASSWORDS = {"lea": "lea's pässword", "max": "max's password", "ann": "the other ann", "search": "searcher's"}
MEMBERS_BY_GROUP = {"eyes": ("lea", "ann"), "audit": ("ann",)}
SLAPD_CONFIG_TEMPLATE = """
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/inetorgperson.schema
modulepath /usr/lib/ldap
moduleload back_mdb
allow bind_anon_dn
TLSCertificateFile {key_pair.certificate_path}
TLSCertificateKeyFile {key_pair.key_path}
database mdb
suffix {base_dn}
directory {data_directory}
access to attrs=userPassword by * auth
access to * by users read by * auth
"""


def build_ldif():
    entries = [f"dn: {BASE_DN}\nobjectClass: domain\ndc: example"]
    for username, password in LDAP_PASSWORDS.items():
        entries.append(
            f"dn: uid={username},{BASE_DN}\nobjectClass: inetOrgPerson\n"
            f"uid: {username}\ncn: Staff {username}\nsn: S\nuserPassword: {password}"
        )
    for group, usernames in MEMBERS_BY_GROUP.items():
        members = "".join(f"\nmember: uid={username},{BASE_DN}" for username in usernames)
        entries.append(f"dn: cn={group},{BASE_DN}\nobjectClass: groupOfNames\ncn: {group}{members}")
    return "\n\n".join(entries) + "\n"


def is_port_open(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def ldap_urls(tmp_path_factory, server_key_pair):
    """Run slapd, and yield its URLs by scheme."""
    if not SLAPD_PATH:
        pytest.skip("slapd is not installed (Debian: slapd)")
    data_directory = tmp_path_factory.mktemp("slapd")
    config_path = data_directory / "slapd.conf"
    config_path.write_text(
        SLAPD_CONFIG_TEMPLATE.format(key_pair=server_key_pair, base_dn=BASE_DN, data_directory=data_directory)
    )
    subprocess.run([SLAPADD_PATH, "-f", config_path], input=build_ldif().encode(), check=True)
    ports = {"ldap": find_free_port(), "ldaps": find_free_port()}
    urls = {scheme: f"{scheme}://127.0.0.1:{port}" for scheme, port in ports.items()}
    with subprocess.Popen([SLAPD_PATH, "-d", "0", "-f", config_path, "-h", " ".join(urls.values())]) as process:
        while process.poll() is None and not is_port_open(ports["ldaps"]):
            time.sleep(0.05)
        yield urls
        process.kill()


@pytest.fixture
def create_ldap_harness(create_review_harness, ldap_urls, tmp_path):
    def create_harness(scheme="ldap", ca_certificate_path=None):
        (tmp_path / "secret").write_text(LDAP_PASSWORDS["search"])
        ca_setting = f"ca_certificate = '{ca_certificate_path}'\n" if ca_certificate_path else ""
        return create_review_harness(
            f"[review.ldap]\nurl = '{ldap_urls[scheme]}'\nbase = '{BASE_DN}'\n"
            f"bind_dn = 'uid=search,{BASE_DN}'\nbind_password = '../secret'\n"
            f"reviewer_group = 'cn=eyes,{BASE_DN}'\nauditor_group = 'cn=audit,{BASE_DN}'\n{ca_setting}"
        )

    return create_harness


@pytest.mark.parametrize(("scheme", "use_tls"), [("ldap", False), ("ldap", True), ("ldaps", True)])
def test_ldap_login_with_valid_password_grants_group_roles(create_ldap_harness, server_key_pair, scheme, use_tls):
    client = create_ldap_harness(scheme, server_key_pair.certificate_path if use_tls else None).create_client()
    assert client.log_in("LEA", LDAP_PASSWORDS["lea"]).status_code == 303
    assert "Staff lea" in client.get("/queue").text
    assert client.get("/audit").status_code == 403


def test_ldap_login_with_invalid_credentials_returns_401(create_ldap_harness):
    harness = create_ldap_harness()
    credentials = [
        ("lea", "wrong"),
        ("lea", ""),
        ("le*", LDAP_PASSWORDS["lea"]),
        ("max", LDAP_PASSWORDS["max"]),  # A member of no group.
        ("ann", LDAP_PASSWORDS["ann"]),  # A local account has this name.
    ]
    assert [harness.create_client().log_in(*credential).status_code for credential in credentials] == [401] * 5


def test_ldap_account_disabled_by_administrator_loses_access(create_ldap_harness):
    harness = create_ldap_harness()
    client = harness.create_client()
    administrator = harness.create_client("adm")
    client.log_in("lea", LDAP_PASSWORDS["lea"])
    response = administrator.submit_form("/accounts/password", name="lea", password=PASSWORD)
    assert "come from the directory" in response.text
    administrator.submit_form("/accounts/disable", name="lea")
    assert (client.get("/queue").status_code, client.log_in("lea", LDAP_PASSWORDS["lea"]).status_code) == (401, 401)


@pytest.mark.parametrize("scheme", ["ldap", "ldaps"])
def test_ldap_login_with_untrusted_certificate_fails_but_local_login_works(
    create_ldap_harness, create_key_pair, scheme
):
    harness = create_ldap_harness(scheme, create_key_pair().certificate_path)
    assert harness.create_client().log_in("lea", LDAP_PASSWORDS["lea"]).status_code == 503
    assert harness.create_client().log_in("ann").status_code == 303


@pytest.mark.parametrize("fault", ["hang", "drop"])
def test_ldap_login_with_failing_server_returns_503_without_lockout(create_review_harness, monkeypatch, fault):
    monkeypatch.setattr("daemon.review.auth.ldap.TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("storage.repositories.auth.login_sessions.MAX_ATTEMPTS_PER_NAME", 1)

    def drop_connections():
        for _ in range(2):
            with server_socket.accept()[0] as connection:
                connection.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        if fault == "drop":
            threading.Thread(target=drop_connections, daemon=True).start()
        url = f"ldap://127.0.0.1:{server_socket.getsockname()[1]}"
        harness = create_review_harness(f"[review.ldap]\nurl = '{url}'\nbase = '{BASE_DN}'\nreviewer_group = 'cn=x'")
        responses = [harness.create_client().log_in("lea", "password") for _ in range(2)]

    assert [response.status_code for response in responses] == [503, 503]
    assert "directory cannot be reached" in responses[0].text


@pytest.mark.parametrize("key", ["base", "auditor_group"])
def test_check_ldap_directory_missing_entry_names_setting(create_ldap_harness, key):
    ldap_settings = create_ldap_harness().settings.review.ldap
    check_ldap_directory(ldap_settings)
    with pytest.raises(FundusdError, match=rf"Check review\.ldap\.{key}"):
        check_ldap_directory(ldap_settings.model_copy(update={key: f"cn=absent,{BASE_DN}"}))
