"""TLS, mutual TLS and tokens, from both ends."""

import contextlib
import dataclasses
import shutil
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import haversack
from haversack.remote.credentials import channel_credentials
from tests.calls import SMALL, SMALL_SAVED
from tests.certificates import Authority
from tests.servers import Server, wait_until

TOKEN = "correct-horse-battery"


def works(target, **options):
    with haversack.Client(target, **options) as client:
        return client.solve(**SMALL).saved == SMALL_SAVED


def eventually_works(target, **options):
    def attempt():
        with contextlib.suppress(haversack.AccessDenied, haversack.Unavailable):
            return works(target, **options)

    return wait_until(attempt)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A server with everything on, and what a caller needs to be let in."""
    folder = tmp_path_factory.mktemp("secrets")
    ours, theirs = Authority(folder, "ours"), Authority(folder, "theirs")
    cert, key = ours.issue()
    token_file = folder / "token"
    token_file.write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b"\r\n")
    server = Server(
        *("--tls-cert", cert, "--tls-key", key),
        *("--tls-client-ca", ours.ca, "--token-file", token_file),
    )
    cert, key = ours.issue("trainer")
    tls = haversack.TLS(ca=ours.ca, cert=cert, key=key)
    yield SimpleNamespace(server=server, tls=tls, ours=ours, theirs=theirs, token_file=token_file)
    server.kill()


def test_the_right_credentials_by_argument_or_variable(secured, monkeypatch):
    assert works(secured.server.target, tls=secured.tls, token=TOKEN)
    monkeypatch.setenv("HAVERSACK_TLS_CA", str(secured.tls.ca))
    monkeypatch.setenv("HAVERSACK_TLS_CLIENT_CERT", str(secured.tls.cert))
    monkeypatch.setenv("HAVERSACK_TLS_CLIENT_KEY", str(secured.tls.key))
    monkeypatch.setenv("HAVERSACK_TOKEN_FILE", str(secured.token_file))
    assert works(secured.server.target)


@pytest.mark.parametrize(
    ("token", "words"),
    [(None, "requires a bearer token"), (TOKEN + "x", "refused the token"), ("é", "ASCII")],
)
def test_a_wrong_token_is_named_and_never_shown(secured, token, words):
    with pytest.raises(haversack.AccessDenied, match=words) as error:
        works(secured.server.target, tls=secured.tls, token=token)
    assert TOKEN not in str(error.value) + "".join(secured.server.lines)


def identity(pair):
    return dict(zip(("cert", "key"), pair, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda s: {"ca": s.theirs.ca},
        lambda s: {"ca": None},
        lambda s: {"server_name": "elsewhere"},
        lambda s: identity([None, None]),
        lambda s: identity(s.theirs.issue("trainer")),
        lambda s: identity(s.ours.issue("trainer", days=-1)),
    ],
    ids=["ca", "roots", "name", "anonymous", "stranger", "expired"],
)
def test_a_wrong_certificate_is_refused_with_a_hint(secured, change):
    tls = dataclasses.replace(secured.tls, **change(secured))
    with pytest.raises(haversack.Unavailable, match="accept each other's certificates"):
        works(secured.server.target, tls=tls, token=TOKEN)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: {"key": s.ours.issue()[1]}, "cannot load the client certificate"),
        (lambda s: {"ca": "missing.pem"}, "missing.pem"),
    ],
    ids=["key", "missing"],
)
def test_an_unusable_file_is_named(secured, change, words):
    tls = dataclasses.replace(secured.tls, **change(secured))
    with pytest.raises(haversack.AccessDenied, match=words):
        works(secured.server.target, tls=tls, token=TOKEN)


@pytest.mark.slow
def test_tls_on_one_side_only_is_refused_with_a_hint(secured, server):
    with pytest.raises(haversack.Unavailable, match="both sides agree on TLS"):
        works(secured.server.target)
    with pytest.raises(haversack.Unavailable, match="both sides agree on TLS"):
        works(server.target, tls=secured.tls)


def test_an_outage_is_not_a_wrong_certificate(secured, dead_target):
    with pytest.raises(haversack.Unavailable):
        works(dead_target, tls=secured.tls)


def test_probes_need_no_token(secured):
    assert [secured.server.get(path)[0] for path in ("/healthz", "/readyz")] == [200, 200]
    with grpc.secure_channel(secured.server.target, channel_credentials(secured.tls)) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.slow
def test_tokens_rotate_without_a_restart(start_server, tmp_path):
    file = tmp_path / "token"
    file.write_text("old")
    server = start_server("--token-file", file)
    file.write_text("new\nold\n")
    assert eventually_works(server.target, token="new")
    assert works(server.target, token="old")

    file.write_text("")
    wait_until(lambda: works(server.target, token="old") and server.events("reload_failed"))
    file.write_text("newest")
    assert eventually_works(server.target, token=file)
    with pytest.raises(haversack.AccessDenied):
        works(server.target, token="old")


@pytest.mark.slow
def test_certificates_rotate_without_a_restart(start_server, tmp_path):
    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    cert, key = old.issue("solver.test")
    server = start_server("--tls-cert", cert, "--tls-key", key)
    trusting_old = haversack.TLS(ca=old.ca, server_name="solver.test")
    new_cert, new_key = new.issue()

    shutil.copy(new_cert, cert)
    wait_until(lambda: works(server.target, tls=trusting_old) and server.events("reload_failed"))
    shutil.copy(new_key, key)
    assert eventually_works(server.target, tls=haversack.TLS(ca=new.ca))
    assert "PRIVATE KEY" not in "".join(server.lines)
