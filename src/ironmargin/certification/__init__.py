"""Proofs of robustness: a lower bound to set beside an attack's upper one."""

from ironmargin.certification.certifier import certify
from ironmargin.certification.result import Proof, SmoothedProof
from ironmargin.certification.smoothing import Smoothed

__all__ = ["Proof", "Smoothed", "SmoothedProof", "certify"]
