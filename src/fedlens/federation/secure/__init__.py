"""Secure aggregation: Bonawitz et al. 2017, in its form for an honest-but-curious coordinator.

A sum takes four exchanges: public keys, encrypted shares, the masked task, and the unmasking.
"""
