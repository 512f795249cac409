"""The addresses, credentials and certificates for connecting to NATS, and the translation of connection errors."""

import ssl
from pathlib import Path
from urllib.parse import urlsplit

from faststream.nats.security import NatsCredentials, NatsSecurity, NatsToken, NatsUserPassword

from modelyard.errors import OperatorError
from modelyard.settings import Settings

_REFUSALS = ("authorization violation", "authentication expired", "authentication revoked", "permissions violation")
_TLS_HINT = (
    "Check MODELYARD_NATS_CA, MODELYARD_NATS_CERT and MODELYARD_NATS_KEY, and that the server's certificate names the "
    "host in MODELYARD_NATS_URL."
)


class ConnectionOptions:
    """Raises `invalid_setting` for options that no server could accept, because the client would retry for ever."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.servers = _servers(settings)
        self._tls: ssl.SSLContext | None = None
        if settings.nats_ca or settings.nats_cert or settings.nats_key:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self.read_certificates()
        self.security = self._security()

    def read_certificates(self) -> None:
        """Also called after a failed connection, because the certificates may have been renewed."""
        ca, cert, key = self._settings.nats_ca, self._settings.nats_cert, self._settings.nats_key
        if self._tls is None:
            return
        if key and not cert:
            raise _invalid("MODELYARD_NATS_KEY is set without MODELYARD_NATS_CERT.", "Set both or neither.")
        try:
            if ca:
                self._tls.load_verify_locations(ca.expanduser())
            else:
                self._tls.load_default_certs()
        except OSError as error:
            raise _invalid(f"Cannot load MODELYARD_NATS_CA, {ca}: {error}", "Use a PEM file.") from error
        try:
            if cert:
                # With no password given, OpenSSL would ask the terminal for one.
                self._tls.load_cert_chain(cert.expanduser(), key and key.expanduser(), password="")
        except OSError as error:
            message = f"Cannot load MODELYARD_NATS_CERT, {cert}, with the key in {key or cert}: {error}"
            raise _invalid(message, "Use a matching certificate and key in PEM format, with no passphrase.") from error

    def _security(self) -> NatsSecurity:
        settings, tls = self._settings, self._tls
        ways = {
            "MODELYARD_NATS_URL": any("@" in server for server in self.servers),
            "MODELYARD_NATS_USER": settings.nats_user,
            "MODELYARD_NATS_TOKEN": settings.nats_token,
            "MODELYARD_NATS_CREDS": settings.nats_creds,
        }
        if len(given := [name for name, value in ways.items() if value]) > 1:
            raise _invalid(f"{' and '.join(given)} each give credentials for NATS.", "Set only one of them.")
        if settings.nats_user and settings.nats_password:
            return NatsUserPassword(settings.nats_user, settings.nats_password.get_secret_value(), ssl_context=tls)
        if settings.nats_user or settings.nats_password:
            raise _invalid("MODELYARD_NATS_USER and MODELYARD_NATS_PASSWORD go together.", "Set both or neither.")
        if settings.nats_token:
            return NatsToken(settings.nats_token.get_secret_value(), ssl_context=tls)
        if settings.nats_creds:
            return NatsCredentials.from_file(_checked(settings.nats_creds.expanduser()), ssl_context=tls)
        return NatsSecurity(ssl_context=tls)


def connection_error(error: Exception) -> OperatorError:
    """Translate a connection error into an OperatorError with a hint."""
    cause = str(error).removeprefix("nats: ") or type(error).__name__
    if any(words in cause.lower() for words in _REFUSALS):
        hint = "Check MODELYARD_NATS_USER and _PASSWORD, _TOKEN or _CREDS, and what the server allows that user."
        return OperatorError("broker_denied", f"NATS refused the credentials: {cause}", hint)
    is_cut_off = isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError)
    if (isinstance(error, ssl.SSLError) and not is_cut_off) or "secure connection" in cause:
        return OperatorError("broker_denied", f"TLS with NATS failed: {cause}", _TLS_HINT)
    hint = "Check MODELYARD_NATS_URL, and that the server runs with JetStream (-js)."
    return OperatorError("broker_unavailable", f"NATS is not answering: {cause}", hint)


def _servers(settings: Settings) -> list[str]:
    if settings.nats_url is None:
        raise _invalid("MODELYARD_NATS_URL is not set.", "Set it, or let `modelyard up` start a server.")
    servers = [server.strip() for server in settings.nats_url.get_secret_value().split(",") if server.strip()]
    if not servers or not all(map(_is_address, servers)):
        hint = "Write nats://host:4222 or tls://host:4222, with commas between several."
        raise _invalid("MODELYARD_NATS_URL is no list of NATS servers.", hint)
    return servers


def _is_address(server: str) -> bool:
    try:
        url = urlsplit(server if "://" in server else f"nats://{server}")
        return url.scheme in ("nats", "tls", "ws", "wss") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _checked(creds: Path) -> Path:
    """nats-py would search a file without a JWT for ever, and block the event loop."""
    hint = "Use a credentials file, such as one that `nsc generate creds` writes."
    try:
        content = creds.read_bytes()
    except OSError as error:
        raise _invalid(f"Cannot read MODELYARD_NATS_CREDS, {creds}: {error.strerror}.", hint) from error
    if b"BEGIN NATS USER JWT" not in content or b"BEGIN USER NKEY SEED" not in content:
        raise _invalid(f"MODELYARD_NATS_CREDS, {creds}, does not hold a user's JWT and seed.", hint)
    return creds


def _invalid(message: str, hint: str) -> OperatorError:
    return OperatorError("invalid_setting", message, hint)
