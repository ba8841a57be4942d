"""FORMER NAME"""

from roost._common.unsupported import unsupported as left_out

__all__ = ["left_out"]
