"""Differential privacy (`dp`) and secure multi-party computation (`mpc`)."""
