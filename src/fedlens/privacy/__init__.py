"""Differential privacy, the cryptography of a secure sum, and the membership attack."""
