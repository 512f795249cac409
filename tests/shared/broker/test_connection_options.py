"""Credentials and TLS, against real servers that demand them."""

import asyncio
import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from modelyard.broker.connection import connect
from modelyard.broker.connection_options import ConnectionOptions
from modelyard.broker.provisioning import provision
from modelyard.errors import OperatorError
from modelyard.settings import Settings
from modelyard_cli import doctor
from modelyard_cli.stack import programs
from modelyard_cli.stack.servers import Launch
from tests.support import samples
from tests.support.credentials import Authority, Operator
from tests.support.ports import held_port
from tests.support.servers import Server
from tests.support.stack import Shell
from tests.support.waiting import eventually

PASSWORD = "p@ss/w:rd, #1"
USER = {"nats_user": "yard", "nats_password": PASSWORD}
DEMANDS_USER = f'authorization {{ user: yard, password: "{PASSWORD}" }}\n'


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def demanding(servers, tmp_path):
    """Starts a server with this configuration, and gives its URL."""
    if os.environ.get("MODELYARD_TEST_CONTAINERS"):
        pytest.skip("needs nats-server as a local program")

    def start(config):
        port, file = held_port(), tmp_path / "nats.conf"
        file.write_text(f'listen: 127.0.0.1:{port}\njetstream {{ store_dir: "{tmp_path}" }}\n{config}')

        def answers():
            with socket.socket() as connection:
                return connection.connect_ex(("127.0.0.1", port)) == 0

        command = [str(programs.obtain(programs.NATS, Settings())), "-c", str(file)]
        servers.enter_context(Server(Launch("nats", command, answers=answers), tmp_path))
        return f"nats://127.0.0.1:{port}"

    return start


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    ours, strangers = (Authority(tmp_path_factory.mktemp("tls") / name) for name in ("ours", "strangers"))

    def config(host="IP:127.0.0.1", verify=False):
        certificate, key = ours.issue("server", host)
        return (
            f'tls {{ cert_file: "{certificate}", key_file: "{key}", ca_file: "{ours.certificate}", verify: {verify} }}'
        )

    def client(authority):
        return dict(zip(("nats_cert", "nats_key"), authority.issue("client"), strict=True))

    trusting = {"nats_ca": ours.certificate}
    return SimpleNamespace(
        config=config,
        trusting=trusting,
        client=client(ours),
        stranger=client(strangers),
        other_ca=strangers.certificate,
    )


async def assert_works(url, **settings):
    async with asyncio.timeout(30), connect(Settings(nats_url=url, **settings)) as broker:
        await broker.events.append("a_v1", samples.submitted())
        assert (await broker.events.state("a_v1")).due == "upload"


async def refusal(url, **settings):
    with pytest.raises(OperatorError) as caught:
        await provision(Settings(nats_url=url, **settings), patience=20)
    assert caught.value.code == "broker_denied", caught.value
    return f"{caught.value.message} {caught.value.hint}"


async def test_a_user_and_a_password_that_no_url_could_hold(demanding):
    url = demanding(DEMANDS_USER)
    await assert_works(url, **USER)
    said = await refusal(url, nats_user="yard", nats_password="mistaken")
    assert "refused the credentials" in said
    assert "MODELYARD_NATS_USER" in said
    assert "mistaken" not in said
    assert "refused the credentials" in await refusal(url)


async def test_a_token(demanding):
    url = demanding('authorization { token: "right" }')
    await assert_works(url, nats_token="right")
    assert "refused the credentials" in await refusal(url, nats_token="wrong")


async def test_a_creds_file(demanding, tmp_path):
    operator = Operator()
    url = demanding(operator.config)
    await assert_works(url, nats_creds=operator.write_creds(tmp_path / "ours.creds"))
    assert "refused the credentials" in await refusal(url, nats_creds=Operator().write_creds(tmp_path / "other.creds"))


async def test_a_user_who_may_not_use_jetstream_is_told_the_subject(demanding):
    url = demanding('authorization { users: [{user: u, password: p, permissions: {publish: "other.>"}}] }')
    assert "$js.api" in (await refusal(url, nats_user="u", nats_password="p")).lower()


async def test_tls_needs_the_servers_authority(demanding, tls):
    url = demanding(DEMANDS_USER + tls.config())
    await assert_works(url, **USER, **tls.trusting)
    assert "certificate verify failed" in await refusal(url, **USER, nats_ca=tls.other_ca)
    assert "MODELYARD_NATS_CA" in await refusal(url, **USER)


async def test_a_certificate_for_another_host_is_refused(demanding, tls):
    assert "mismatch" in await refusal(demanding(tls.config("DNS:other.example")), **tls.trusting)


async def test_a_password_is_never_sent_in_the_clear_once_tls_is_asked_for(demanding, tls):
    url = demanding(DEMANDS_USER)
    assert "TLS with NATS failed" in await refusal(url, **USER, **tls.trusting)
    assert "TLS with NATS failed" in await refusal(url.replace("nats:", "tls:"), **USER)


async def test_a_client_certificate(demanding, tls):
    url = demanding(tls.config(verify=True))
    await assert_works(url, **tls.trusting, **tls.client)
    assert "MODELYARD_NATS_CERT" in await refusal(url, **tls.trusting)
    assert "MODELYARD_NATS_CERT" in await refusal(url, **tls.trusting, **tls.stranger)


async def test_closing_raises_nothing_while_the_server_is_away(demanding, servers, tls):
    async with connect(Settings(nats_url=demanding(tls.config()), **tls.trusting)) as broker:
        servers.close()
        await eventually(lambda: broker.client.is_reconnecting)
        await broker.client.publish("unsent", b"")
    assert broker.client.is_closed


async def test_a_renewed_certificate_is_taken_up_without_a_restart(demanding, tls, tmp_path):
    def mount(pair):
        (tmp_path / "new").write_bytes(b"".join(file.read_bytes() for file in pair.values()))
        return (tmp_path / "new").replace(tmp_path / "client.pem")

    url, faults = demanding(tls.config(verify=True)), []

    async def installation():
        async with connect(settings, faults.append) as broker:
            return broker.installation

    settings = Settings(nats_url=url, nats_cert=mount(tls.stranger), **tls.trusting)
    connecting = asyncio.create_task(installation())
    await eventually(lambda: faults)
    mount(tls.client)
    assert await asyncio.wait_for(connecting, 30)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"nats_user": "yard"}, "go together"),
        ({"nats_password": "secret"}, "go together"),
        ({**USER, "nats_token": "secret"}, "MODELYARD_NATS_USER and MODELYARD_NATS_TOKEN"),
        ({"nats_url": "nats://u:secret@host", "nats_token": "secret"}, "MODELYARD_NATS_URL and MODELYARD_NATS_TOKEN"),
        ({"nats_url": "http://u:secret@host"}, "no list of NATS servers"),
        ({"nats_url": "nats://host:port"}, "no list of NATS servers"),
        ({"nats_creds": "absent.creds"}, "Cannot read MODELYARD_NATS_CREDS"),
        ({"nats_creds": __file__}, "does not hold a user's JWT"),
        ({"nats_ca": __file__}, "Cannot load MODELYARD_NATS_CA"),
        ({"nats_cert": "absent.pem"}, "Cannot load MODELYARD_NATS_CERT"),
        ({"nats_key": "key.pem"}, "without MODELYARD_NATS_CERT"),
    ],
)
def test_what_no_server_could_accept_is_named_before_connecting(settings, said):
    with pytest.raises(OperatorError, match=said) as caught:
        ConnectionOptions(Settings(**{"nats_url": "nats://host"} | settings))
    assert caught.value.code == "invalid_setting"
    assert "secret" not in caught.value.message


@pytest.mark.slow
def test_the_commands_use_the_same_credentials(demanding, tls, tmp_path):
    settings = {"nats_url": demanding(DEMANDS_USER + tls.config(verify=True))} | USER | tls.trusting | tls.client
    shell = Shell(tmp_path, **{f"MODELYARD_{name.upper()}": str(value) for name, value in settings.items()})
    assert "Created the consumer upload\n" in shell("provision").stdout
    assert "answers, with JetStream" in doctor._nats(Settings(**settings))

    shell.environment["MODELYARD_NATS_PASSWORD"] = settings["nats_password"] = "mistaken"
    assert "broker_denied" in shell("provision", status=1).stderr
    with pytest.raises(OperatorError, match="refused the credentials"):
        doctor._nats(Settings(**settings))
