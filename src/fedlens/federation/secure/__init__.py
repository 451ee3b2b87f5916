"""Secure aggregation by pairwise masks, which cancel in the sum (Kursawe et al. 2011).

Each pair of sites derives its masks from the keys that both have had since they joined, so a sum
takes one exchange. It assumes an honest-but-curious coordinator.
"""
