"""Proposal-free view heads."""

from .dense_head import MLLocNetDenseHead

__all__ = ['MLLocNetDenseHead']
