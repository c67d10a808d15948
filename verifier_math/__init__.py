"""The mathematics behind verifier.py: reading.py, arithmetic.py and compare.py. It needs only sympy."""
