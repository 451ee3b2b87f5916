"""A site's key pair, and the secret that it shares with another site."""

from functools import lru_cache

from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedlens.seeds import derive_key

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey
CURVE = ec.SECP384R1()


def public_text(key: PrivateKey) -> str:
    formatted = (formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    return key.public_key().public_bytes(*formatted).decode()


def public_key(text: str) -> PublicKey:
    key = formats.load_ssh_public_key(text.encode())
    if not isinstance(key, PublicKey):
        raise ValueError("not an elliptic-curve key")
    return key


def mask_key(own: PrivateKey, peer: str, purpose: str) -> bytes:
    """Return the key that the peer gets from its own private key and our public one."""
    secret = own.exchange(ec.ECDH(), public_key(peer))
    return HKDF(SHA256(), 32, salt=None, info=f"fedlens mask {purpose}".encode()).derive(secret)


@lru_cache(1024)
def simulated_key(site: str) -> PrivateKey:
    """Return a key that is no secret, since one process holds all the data of a simulation."""
    return ec.derive_private_key(int.from_bytes(derive_key("site key", site)), CURVE)


def simulated_public_key(site: str) -> str:
    return public_text(simulated_key(site))
