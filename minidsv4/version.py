"""The version, which a checkout that is not installed must know too."""

VERSION = "0.1.0"
