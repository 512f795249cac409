"""Throw-away certificates, and the chain of JWTs behind a NATS `.creds` file."""

import base64
import json
import os
import subprocess

import nkeys


class Authority:
    def __init__(self, folder):
        folder.mkdir(parents=True)
        self._folder = folder
        self.certificate, self._key = self._make("ca", "-addext", "keyUsage=critical,keyCertSign")

    def issue(self, name, *hosts):
        """A certificate for servers and clients alike, and its key. A host is `DNS:name` or `IP:address`."""
        names = ["-addext", f"subjectAltName={','.join(hosts)}"] if hosts else []
        leaf = ["-addext", "basicConstraints=critical,CA:FALSE", "-addext", "extendedKeyUsage=serverAuth,clientAuth"]
        return self._make(name, "-CA", self.certificate, "-CAkey", self._key, *leaf, *names)

    def _make(self, name, *options):
        certificate, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        request = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
        files = ["-subj", f"/CN={name}", "-out", certificate, "-keyout", key]
        subprocess.run(["openssl", *request, *files, *options], check=True, capture_output=True)
        return certificate, key


class Operator:
    """What `nsc` would make: an operator, its system account, and one account with JetStream."""

    def __init__(self):
        operator, system = _key_pair(nkeys.PREFIX_BYTE_OPERATOR), _key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
        self._account = _key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
        limits = dict.fromkeys(("subs", "data", "payload", "conn", "disk_storage", "streams", "consumer"), -1)
        accounts = {
            _public(system): _jwt(operator, system, type="account"),
            _public(self._account): _jwt(operator, self._account, type="account", limits=limits),
        }
        self.config = (
            f"operator: {_jwt(operator, operator, type='operator')}\n"
            f"system_account: {_public(system)}\n"
            f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}\n"
        )

    def write_creds(self, path):
        user = _key_pair(nkeys.PREFIX_BYTE_USER)
        parts = {
            "NATS USER JWT": _jwt(self._account, user, type="user", subs=-1, data=-1, payload=-1),
            "USER NKEY SEED": bytes(user.seed).decode(),
        }
        path.write_text("".join(f"-----BEGIN {n}-----\n{text}\n------END {n}------\n\n" for n, text in parts.items()))
        return path


def _key_pair(kind):
    return nkeys.from_seed(bytearray(nkeys.encode_seed(os.urandom(32), kind)))


def _public(pair):
    return pair.public_key.decode()


def _jwt(issuer, subject, **nats):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    claims = {"iss": _public(issuer), "sub": _public(subject), "nats": nats | {"version": 2}}
    signed = b".".join(encode(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, claims))
    return (signed + b"." + encode(issuer.sign(signed))).decode()
