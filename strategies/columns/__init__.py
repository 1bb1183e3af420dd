"""Strategies for peers that hold different columns (vertical federated learning).

The label owner is the peer that holds the labels. A guest (feature party) holds only feature
columns. A dealer holds no data, and supplies the randomness for secure products. A shard is one
peer's part of the model.
"""
