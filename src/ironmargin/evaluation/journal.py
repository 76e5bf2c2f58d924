"""`digest` for the comparison, until it imports the fingerprints itself."""

from ironmargin.runtime.fingerprints import digest as digest
