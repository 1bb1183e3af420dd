"""Secure multi-party computation: key agreement, secure aggregation, Beaver products and PSI.

The threat model is semi-honest: peers follow the protocol, and may analyse what they receive.
"""
