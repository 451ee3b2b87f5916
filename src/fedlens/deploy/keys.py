"""The coordinator's certificates and a site's key. A private key never leaves where it was made."""

import hashlib
import ipaddress
import os
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec

from fedlens.deploy.processes import LOOPBACK
from fedlens.errors import FederationError, StorageError
from fedlens.federation.secure.keys import public_key, public_text
from fedlens.storage.files import reading

_VALID_FOR = timedelta(days=3650)
_USES = (
    "digital_signature", "content_commitment", "key_encipherment", "data_encipherment",
    "key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only",
)  # fmt: skip


class Certificates(NamedTuple):
    authority: bytes
    server: bytes
    server_key: bytes


def new_certificates(host: str) -> Certificates:
    """Make an authority and one certificate. The authority's key is then forgotten."""
    authority, server = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    issuer, subject = (
        x509.Name.from_rfc4514_string(f"CN=fedlens {role}") for role in ("authority", "coordinator")
    )

    def signed(name: x509.Name, key: ec.EllipticCurvePrivateKey, last: x509.ExtensionType) -> bytes:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer, name, key.public_key(), x509.random_serial_number()
        )
        builder = builder.not_valid_before(now - timedelta(days=1))
        builder = builder.not_valid_after(now + _VALID_FOR)
        for extension, critical in (
            (x509.BasicConstraints(ca=key is authority, path_length=None), True),
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), False),
            (last, key is authority),
        ):
            builder = builder.add_extension(extension, critical)
        return builder.sign(authority, hashes.SHA384()).public_bytes(formats.Encoding.PEM)

    signs = x509.KeyUsage(**{use: use == "key_cert_sign" for use in _USES})
    names = x509.SubjectAlternativeName(map(_subject_name, dict.fromkeys([host, LOOPBACK])))
    return Certificates(
        signed(issuer, authority, signs),
        signed(subject, server, names),
        _private_bytes(server, formats.PrivateFormat.PKCS8),
    )


def _subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def new_site_key(name: str) -> tuple[bytes, str]:
    """Return the private key, and the public one as a line that ends in the site's name."""
    key = ec.generate_private_key(ec.SECP384R1())
    return _private_bytes(key, formats.PrivateFormat.OpenSSH), f"{public_text(key)} {name}\n"


def _private_bytes(key: ec.EllipticCurvePrivateKey, form: formats.PrivateFormat) -> bytes:
    return key.private_bytes(formats.Encoding.PEM, form, formats.NoEncryption())


def write_secret(path: Path, secret: bytes) -> None:
    with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(secret)


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = formats.load_ssh_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise StorageError(f"{path} is missing, damaged or not yours to read. Restore it.")
    return key


def read_coordinator_key(path: Path) -> ec.EllipticCurvePrivateKey:
    with reading(path):
        key = formats.load_pem_private_key(path.read_bytes(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise TypeError(key)
    return key


def certified_key(certificate: str, authority: str) -> ec.EllipticCurvePublicKey | None:
    """Return the key in a certificate, if this authority has issued it."""
    try:
        theirs, ours = (
            x509.load_pem_x509_certificate(t.encode()) for t in (certificate, authority)
        )
        theirs.verify_directly_issued_by(ours)
        key = theirs.public_key()
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        return None
    return key if isinstance(key, ec.EllipticCurvePublicKey) else None


def read_public_key(path: Path) -> tuple[str, str]:
    """Return the site's name, and its key."""
    try:
        kind, body, name = path.read_text(encoding="utf-8-sig").strip().split(" ", 2)
        public_key(f"{kind} {body}")
    except (OSError, ValueError, UnsupportedAlgorithm):
        name = ""
    if not (name and name.isprintable()):
        raise FederationError(
            f"{path} is missing, or is no site's public key. Give the site.pub that fedlens site "
            "init made. The site keeps site.key to itself."
        )
    return name, f"{kind} {body}"


def fingerprint(text: str) -> str:
    """Short enough to compare by telephone."""
    digest = hashlib.sha256("".join(text.split()).encode()).hexdigest()
    return " ".join(digest[at : at + 4] for at in range(0, 32, 4))
