"""Holds the fused GPU kernels.

`NAME.py` has a torch reference and the examples that it is checked on. `NAME_triton.py` has a function of the
same name and signature in Triton. It is imported only when it is chosen, so a CPU needs no Triton.
"""
