"""Key agreement, sealed messages and secret sharing, as hexadecimal text for a message."""

import math
import secrets
from collections.abc import Mapping

from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fedlens.privacy.noise import KEY_BYTES

_CURVE = ec.SECP384R1()
_NONCE_BYTES = 12
_BLOCKS = (slice(0, 16), slice(16, 32))  # PyCryptodome shares 16 bytes at a time.


def sites_needed(threshold: float, sites: int) -> int:
    return max(math.ceil(round(threshold * sites, 9)), sites // 2 + 1)


def new_seed() -> str:
    return secrets.token_hex(KEY_BYTES)


def public_key(seed: str) -> str:
    point = _private_key(seed).public_key()
    return point.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint).hex()


def agree(seed: str, peer: str, purpose: str) -> bytes:
    """Return the key that the peer gets from its own seed and our public key."""
    point = ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, bytes.fromhex(peer))
    return _derive(_private_key(seed).exchange(ec.ECDH(), point), purpose, KEY_BYTES)


def seal(key: bytes, text: str, address: str) -> str:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return (nonce + AESGCM(key).encrypt(nonce, text.encode(), address.encode())).hex()


def unseal(key: bytes, sealed: str, address: str) -> str:
    raw = bytes.fromhex(sealed)
    return AESGCM(key).decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], address.encode()).decode()


def split(seed: str, needed: int, holders: int) -> list[str]:
    blocks = (Shamir.split(needed, holders, bytes.fromhex(seed)[block], False) for block in _BLOCKS)
    return [b"".join(part for _, part in parts).hex() for parts in zip(*blocks, strict=True)]


def combine(shares: Mapping[int, str]) -> str:
    """Recover a seed from just enough shares, each under its place in `split`'s list."""
    points = [(place + 1, bytes.fromhex(share)) for place, share in shares.items()]
    blocks = (Shamir.combine([(x, y[block]) for x, y in points], False) for block in _BLOCKS)
    return b"".join(blocks).hex()


def _private_key(seed: str) -> ec.EllipticCurvePrivateKey:
    # 128 bits more than the order has, so that the remainder is as good as uniform.
    number = int.from_bytes(_derive(bytes.fromhex(seed), "private key", 64))
    return ec.derive_private_key(number % (_CURVE.group_order - 1) + 1, _CURVE)


def _derive(secret: bytes, purpose: str, length: int) -> bytes:
    return HKDF(SHA256(), length, salt=None, info=f"fedlens {purpose}".encode()).derive(secret)
